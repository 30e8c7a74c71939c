"""`--command "tool {model}"`: a converter or compiler that takes a model if it exits with 0."""

import os
import re
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from onnxfix.errors import Hang, OnnxfixError, RunFailure, shortened
from onnxfix.runtimes.probed import UsersRuntime
from onnxfix.runtimes.runner import Feed, Run, Runner
from onnxfix.runtimes.runtime import Runtime

if TYPE_CHECKING:
    from onnxfix.runtimes.pool import Pool

PLACEHOLDER = "{model}"
_INTERPRETER = re.compile(r"python\d*|node|bash|sh")  # a report names the script instead


class Command(UsersRuntime):
    name, title = "command", "the command"
    example = f"--command 'tool {PLACEHOLDER}'"
    meaning = "The program exits with 0. The numbers are compared on the CPU."
    option = "command"
    error_label = "it says"
    verb = "accepted"

    def start(self, pool: "Pool", version: str | None) -> Runner:
        return CommandRunner(self, words_of(pool.options.command or ""), pool.options.timeout)


class CommandRunner(Runner):
    verb = "accepted"

    def __init__(self, runtime: Runtime, words: list[str], timeout: float) -> None:
        is_interpreter = _INTERPRETER.fullmatch(Path(words[0]).stem)
        named = [word for word in words[1:] if not word.startswith("-") and PLACEHOLDER not in word]
        super().__init__(runtime, Path(named[0] if is_interpreter and named and "-c" not in words else words[0]).name)
        self._words, self._timeout = words, timeout
        self._outputs: set[Path] = set()  # the files in the command that the program itself writes

    def run(self, model: Path, feeds: Sequence[Feed]) -> Sequence[Run]:
        from onnxfix import files
        from onnxfix.files.writing import disposable_copy
        from onnxfix.runtimes.install.tools import Deadline, Failed, TimedOut, execute

        before = self._stamps()
        with disposable_copy(files.read(model)) as path:
            words = [word.replace(PLACEHOLDER, str(path)) for word in self._words]
            try:
                execute(*words, deadline=Deadline(self._timeout))
            except Failed as failure:
                output = failure.output.replace(f"{path.parent}{os.sep}", "")
                raise RunFailure(shortened(output) or f"exit status {failure.status}") from failure
            except TimedOut as failure:
                raise Hang(str(failure)) from failure
            finally:
                self._outputs.update(file for file, stamp in self._stamps().items() if before.get(file) != stamp)
        return []

    def identity(self) -> tuple[object, object]:
        return self._words, sorted(item for item in self._stamps().items() if item[0] not in self._outputs)

    def _stamps(self) -> dict[Path, tuple[int, int]]:
        """The state of the program, of the Python packages beside it, and of each file in the words."""
        program = Path(shutil.which(self._words[0]) or "")
        packages = program.parent.parent.glob("Lib/site-packages" if os.name == "nt" else "lib/python*/site-packages")
        words = [str(program), *(word.rpartition("=")[2] for word in self._words[1:])]
        paths = [*(Path(word) for word in filter(os.path.isfile, words)), *packages]
        return {path.resolve(): (path.stat().st_size, path.stat().st_mtime_ns) for path in paths}


def words_of(command: str | Sequence[str]) -> list[str]:
    """Split the command as a shell would. On Windows, a backslash belongs to a path."""
    if isinstance(command, str):
        lexer = shlex.shlex(command, posix=True)
        lexer.whitespace_split, lexer.commenters, lexer.escape = True, "", "" if os.name == "nt" else lexer.escape
        try:
            command = list(lexer)
        except ValueError as error:
            raise OnnxfixError(f"--command: {str(error).lower()}") from error
    words = [os.path.expanduser(word) for word in command]  # noqa: PTH111, since most words are not paths
    if not any(PLACEHOLDER in word for word in words):
        raise OnnxfixError(f"--command needs {PLACEHOLDER} in the place of the model's path")
    if operator := next((word for word in words if word in ("|", "||", "&&", ">", ">>", "<", "2>&1")), None):
        raise OnnxfixError(f"--command runs without a shell, so {operator} would be an argument. Put it in a script")
    if shutil.which(words[0]) is None:
        raise OnnxfixError(f"--command: there is no program {words[0]}")
    return words


RUNTIME = Command()

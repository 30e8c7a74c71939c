"""`--command "tool {model}"`: a converter or compiler that takes a model if it exits with 0."""

import os
import shlex
import shutil
import tempfile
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
        super().__init__(runtime, Path(words[0]).name)
        self._words, self._timeout = words, timeout

    def run(self, model: Path, feeds: Sequence[Feed]) -> Sequence[Run]:
        """The program gets a copy in a folder of its own, since converters write beside their input, or over it."""
        from onnxfix import files
        from onnxfix.runtimes.install.tools import Deadline, Failed, TimedOut, execute

        with (
            tempfile.TemporaryDirectory(prefix="onnxfix-", ignore_cleanup_errors=True) as folder,
            files.stage(files.read(model), None, path := Path(folder) / "model.onnx") as copy,
        ):
            copy.publish()
            words = [word.replace(PLACEHOLDER, str(path)) for word in self._words]
            try:
                execute(*words, deadline=Deadline(self._timeout))
            except Failed as failure:
                output = failure.output.replace(f"{folder}{os.sep}", "")
                raise RunFailure(shortened(output) or f"exit status {failure.status}") from failure
            except TimedOut as failure:
                raise Hang(str(failure)) from failure
        return []

    def identity(self) -> tuple[object, object]:
        """The words, and the state of the program and of the script that it may be given first."""
        named = map(Path, filter(os.path.isfile, [shutil.which(self._words[0]) or "", *self._words[1:2]]))
        return self._words, [(file.resolve(), file.stat().st_size, file.stat().st_mtime_ns) for file in named]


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

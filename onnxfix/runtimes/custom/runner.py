"""`--runner FILE.py`: whichever runtime the user's own script runs models in."""

from pathlib import Path
from typing import TYPE_CHECKING

from onnxfix.errors import OnnxfixError
from onnxfix.runtimes.probed import UsersRuntime

if TYPE_CHECKING:
    from onnxfix.runtimes import Runner
    from onnxfix.runtimes.pool import Pool


class UsersRunner(UsersRuntime):
    name, title = "runner", "the runner"
    example = "--runner FILE.py"
    meaning = "The file's function run(model_path, inputs) returns the right outputs."
    option = "runner"
    error_label = "it says"

    def start(self, pool: "Pool", version: str | None) -> "Runner":
        from onnxfix.runtimes.install.environments import Environment
        from onnxfix.runtimes.script import ScriptRunner

        script = Path(pool.options.runner or "").expanduser().absolute()
        if not script.is_file():
            raise OnnxfixError(f"--runner {pool.options.runner}: there is no such file")
        runner = ScriptRunner(self, pool, script, pool.users_environment or Environment())
        runner.version = script.name
        return runner

    def is_in_users_python(self, pool: "Pool") -> bool:
        return True


RUNTIME = UsersRunner()

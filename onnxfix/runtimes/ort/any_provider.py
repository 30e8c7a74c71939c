"""`--target DmlExecutionProvider`: any provider of the installed ONNX Runtime, by its own name."""

import re
from typing import TYPE_CHECKING

from onnxfix.errors import OnnxfixError
from onnxfix.runtimes.probed import UsersRuntime
from onnxfix.runtimes.runtime import Choice

if TYPE_CHECKING:
    from onnxfix.runtimes import Runner
    from onnxfix.runtimes.pool import Pool


class AnyProvider(UsersRuntime):
    name, title = "provider", "the provider"
    example = "DmlExecutionProvider"
    meaning = "Any provider of the installed ONNX Runtime: no work on data falls to the CPU, and it is right."
    error_label = "ORT says"
    has_fallback = True

    def claim(self, target: str) -> Choice | None:
        """The provider's name takes the place of the version to try."""
        return Choice(self.versions, (target,)) if re.fullmatch(r"(?i)\w+ExecutionProvider", target) else None

    def start(self, pool: "Pool", version: str | None) -> "Runner":
        from onnxfix.runtimes.install.environments import Environment
        from onnxfix.runtimes.ort import installations
        from onnxfix.runtimes.ort.process import Backend
        from onnxfix.runtimes.ort.runners import ProviderRunner

        process = installations.started(pool, pool.users_environment or Environment())
        name = next((name for name in process.providers if name.lower() == (version or "").lower()), None)
        if name is None:
            raise OnnxfixError(
                f"ONNX Runtime {process.version} has no {version}, only {', '.join(process.providers)}. "
                "--python names another environment"
            )
        process.may_stay_warm = False  # it would hold on to the device
        runner = ProviderRunner(self, process, Backend(name))
        runner.version = f"{name} {process.version}"
        return runner

    def is_in_users_python(self, pool: "Pool") -> bool:
        return True  # if it is not, `start` says why


RUNTIME = AnyProvider()

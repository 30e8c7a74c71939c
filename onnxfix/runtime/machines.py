"""The installations of runtimes that verification may use, and the user's word on which it may install."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from onnxfix.errors import OnnxfixError
from onnxfix.options import PathLike, VerifyOptions
from onnxfix.runtime import environments
from onnxfix.runtime.child import Child, RunFailure
from onnxfix.runtime.environments import Environment, Unavailable
from onnxfix.runtime.runner import HOST, Backend, Runner, outputs_of

NO_RUNTIME = "ONNX Runtime is not installed. Install onnxfix with its [cpu] or [gpu] extra, or pass --prove"
_Kept = TypeVar("_Kept")


class Machines(contextlib.ExitStack):
    """Starts each process once, and stops them all on exit. They stay up between models."""

    def __init__(self, memory: int | None = None) -> None:
        super().__init__()
        self.memory = memory
        self._kept: dict[object, Any] = {}

    def once(self, key: object, make: Callable[[], _Kept]) -> _Kept:
        """What `make` gives, or that it is `Unavailable`. A child process is stopped on exit."""
        if key not in self._kept:
            try:
                made = make()
                self._kept[key] = self.enter_context(made) if isinstance(made, Child) else made
            except Unavailable as obstacle:
                self._kept[key] = obstacle
        if isinstance(self._kept[key], Unavailable):
            raise self._kept[key]
        kept: _Kept = self._kept[key]
        return kept


@dataclass(frozen=True)
class Lab:
    """The machines, under one verification's options."""

    machines: Machines
    options: VerifyOptions

    @property
    def may_use_gpu(self) -> bool:
        return self.options.device != HOST.name

    def runner(self, environment: Environment, *, tf32: bool = False) -> Runner:
        def start() -> Runner:
            runner = Runner(environment, memory=self.machines.memory, tf32=tf32)
            with contextlib.suppress(RunFailure):  # importing is not what the user's time limit is for
                _ = runner.version
            return runner

        runner = self.machines.once((environment, tf32), start)
        runner.timeout = self.options.timeout
        return runner

    def own(self) -> Runner | None:
        """The ONNX Runtime that is installed beside onnxfix."""
        with contextlib.suppress(RunFailure):
            return runner if (runner := self.runner(Environment())).version else None
        return None

    def users(self) -> Runner | None:
        """The one in `--python`, if that has one."""
        with contextlib.suppress(OnnxfixError):
            return self.require_users()
        return None

    def require_users(self) -> Runner | None:
        if not self.options.python:
            return None
        try:
            return runner if (runner := self.runner(Environment(interpreter(self.options.python)))).version else None
        except RunFailure as failure:
            raise OnnxfixError(f"{self.options.python} cannot run ONNX Runtime: {failure}") from failure

    def at_hand(self, wanted: Collection[str] = ()) -> Iterator[Runner]:
        """Installations that need no download, the newest first. Each starts only when it is taken.

        Of the cached releases, which may be many, these are the newest, the oldest and the `wanted` ones.
        """
        started = [(runner.version, runner.environment) for runner in (self.own(), self.users()) if runner]
        cached = environments.cached_releases() if self.options.prove is not False else []
        versions = sorted((version for version, _ in cached), key=environments.version_key)
        chosen = [found for found in cached if found[0] in (*versions[:1], *versions[-1:], *wanted)]
        by_version = dict(reversed([*started, *chosen]))
        for version in sorted(by_version, key=environments.version_key, reverse=True):
            yield self.runner(by_version[version])

    def release(self, version: str, provider: str = HOST.name) -> Runner:
        """Exactly this release, with this provider; or whatever the user's `--python` holds."""
        if users := self.users():
            return users
        if (own := self.own()) and own.version == version and own.is_built_with(provider):
            return own
        is_large = provider != HOST.name  # the wheel with the CPU provider alone is a twentieth of the other
        environment = environments.cached_release(version, gpu=is_large)
        if environment is None:
            if not (self.options.prove is True if is_large else self.options.prove):
                raise Unavailable(f"ORT {version} is not installed; --prove fetches it")
            environment = self.install(
                (version, is_large), lambda: environments.install_release(version, self.options.progress, gpu=is_large)
            )
        return self.runner(environment)

    def install(self, key: object, fetch: Callable[[], Environment]) -> Environment:
        """Only a user who has asked for `--prove` is stopped by a download that fails."""
        try:
            return self.machines.once(key, fetch)
        except Unavailable as obstacle:
            if self.options.prove is True:
                raise OnnxfixError(str(obstacle)) from obstacle
            raise


def probe(runner: Runner, text: str, backend: Backend = HOST) -> Any:
    """The output of a model without inputs, in ONNX's text format. Raises `RunFailure`."""
    import onnx

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "probe.onnx"
        path.write_bytes(onnx.parser.parse_model(text).SerializeToString())
        return outputs_of(runner.run(path, [{}], backend, level="none")[0])[0]


def interpreter(given: PathLike) -> Path:
    """A Python, by path or by name, or the one in an environment's folder. Links stay, since a venv is made of one."""
    path = Path(given)
    candidates = [path / "bin" / "python", path / "Scripts" / "python.exe", path / "python.exe", path]
    found = next((str(candidate) for candidate in candidates if candidate.is_file()), None) or shutil.which(path)
    if found is None:
        raise OnnxfixError(f"--python {given}: there is no such interpreter or environment")
    return Path(found).absolute()

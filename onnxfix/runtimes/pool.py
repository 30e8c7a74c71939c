"""Keeps the runtimes' processes running from one model to the next."""

import contextlib
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from onnxfix.errors import OnnxfixError, Unavailable
from onnxfix.options import DEFAULT_TIMEOUT, VerifyOptions
from onnxfix.runtimes.child import Child
from onnxfix.runtimes.install.environments import INSTALL_SECONDS, Environment

_Kept = TypeVar("_Kept")


class Pool(contextlib.ExitStack):
    """Starts each process once, and stops them all on exit."""

    def __init__(self, options: VerifyOptions | None = None) -> None:
        super().__init__()
        self.options = options or VerifyOptions()
        self._kept: dict[object, Any] = {}

    def once(self, key: object, make: Callable[[], _Kept]) -> _Kept:
        """Call `make` the first time, and remember its result or that it raised `Unavailable`."""
        if key not in self._kept:
            try:
                made = make()
                self._kept[key] = self.enter_context(made) if isinstance(made, Child) else made
            except Unavailable as obstacle:
                self._kept[key] = obstacle
        kept: _Kept = self._kept[key]
        if isinstance(kept, Unavailable):
            raise kept
        if isinstance(kept, Child):
            kept.timeout = self.options.timeout
        return kept

    def environment(self, name: str, cached: Environment | None, install: Callable[..., Environment]) -> Environment:
        """The cached environment, or else a new one, as far as the options allow either.

        A download that fails is an error only for a user who has asked for `--prove`.
        """
        if self.options.prove is False:
            raise Unavailable("--no-prove uses only what is installed beside onnxfix")
        if cached:
            return cached
        if not self.options.prove:
            raise Unavailable(f"{name} is not installed; prove=True fetches it")
        # A download may take longer than a run, unless the user has set the limit.
        seconds = INSTALL_SECONDS if self.options.timeout == DEFAULT_TIMEOUT else self.options.timeout
        try:
            return self.once(name, partial(install, timeout=seconds))
        except Unavailable as obstacle:
            if self.options.prove is True:
                raise OnnxfixError(str(obstacle)) from obstacle
            raise

    @property
    def users_environment(self) -> Environment | None:
        """The environment that `--python` names. Symlinks are not resolved, since a venv's interpreter is one."""
        if not self.options.python:
            return None
        path = Path(self.options.python)
        candidates = [path / "bin" / "python", path / "Scripts" / "python.exe", path / "python.exe", path]
        found = next((str(candidate) for candidate in candidates if candidate.is_file()), None) or shutil.which(path)
        if found is None:
            raise OnnxfixError(f"--python {path}: there is no such interpreter or environment")
        return Environment(Path(found).absolute())

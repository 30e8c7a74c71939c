"""A probed runtime that onnxfix ships: a package to install, and a profile from `onnxfix learn` for each release."""

import contextlib
import importlib.metadata
import inspect
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from onnxfix.errors import BrokenRunner, Unavailable
from onnxfix.runtimes.probed import ProbedRuntime
from onnxfix.runtimes.versions import Version

if TYPE_CHECKING:
    from onnxfix.runtimes import Runner
    from onnxfix.runtimes.install.environments import Environment
    from onnxfix.runtimes.pool import Pool


class PackagedRuntime(ProbedRuntime):
    """Beside the class lie `profiles/VERSION.json` and, unless it has a `start` of its own, a runner in `script.py`."""

    distributions: Sequence[str]  # any of these provides it. The first is the one to install.
    known: Mapping[str, Sequence[str]]  # for each release that has a profile, the oldest first: its other requirements
    terms: str  # the size of the download, and any licence that is not open source
    with_dependencies = True
    error_label = "it says"

    def __init__(self) -> None:
        self._exact = {Version.parse(release): release for release in self.known}
        self.versions = tuple(self._exact)
        self._folder = Path(inspect.getfile(type(self))).parent

    def exact(self, version: Version) -> str:
        return self._exact.get(version, str(version))

    def profile(self, version: Version) -> Path:
        return self._folder / "profiles" / f"{version}.json"

    def start(self, pool: "Pool", version: str | None) -> "Runner":
        from onnxfix.runtimes.script import ScriptRunner

        try:
            return ScriptRunner(self, pool, self._folder / "script.py", self.environment(pool, version))
        except BrokenRunner as broken:
            raise Unavailable(str(broken).partition("\n")[0]) from broken

    def is_in_users_python(self, pool: "Pool") -> bool:
        from onnxfix.runtimes.install.tools import Deadline, execute

        def has_it() -> bool:
            program = "import importlib.metadata as m; print(*(d.metadata['Name'] for d in m.distributions()))"
            with contextlib.suppress(Unavailable):
                names = execute(users.python, "-I", "-c", program, deadline=Deadline(60)) if users else ""
                return not set(self.distributions).isdisjoint(names.lower().replace("_", "-").split())
            return False

        users = pool.users_environment
        return pool.once((self, users), has_it)

    def environment(self, pool: "Pool", version: str | None) -> "Environment":
        """The one in `--python` if it has the runtime, else onnxfix's if it has this release, else a cached one."""
        from onnxfix.runtimes.install import environments

        if (users := pool.users_environment) and self.is_in_users_python(pool):
            return users
        for distribution in self.distributions:
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                own = importlib.metadata.version(distribution)
                if version is None or Version.parse(own) == Version.parse(version):
                    return environments.Environment()
        if version is None:
            raise Unavailable(f"{self.product} is not installed")
        pin = version if version in self.known else f"{version}.*"
        name, needs = f"{self.name}-{version}", self.known[self.exact(self.at(version).version)]
        requirements = [f"{self.distributions[0]}=={pin}", *needs]
        install = partial(
            environments.install,
            name,
            requirements,
            pool.options.progress,
            terms=self.terms,
            with_dependencies=self.with_dependencies,
        )
        return pool.environment(f"{self.product} {version}", environments.cached(name, requirements), install)

"""Keeps a runtime's answers on disk, and forgets them when the runtime changes."""

import contextlib
import json
from typing import Any

from onnxfix._version import __version__
from onnxfix.errors import Unavailable
from onnxfix.probing.probes import digest
from onnxfix.runtimes import Runner
from onnxfix.runtimes.install import cache
from onnxfix.runtimes.install.tools import Deadline

_FOLDER = "learned-facts"


class Memory:
    """One file for each runtime, with a line of JSON for each answer. Several processes may append to it at once."""

    def __init__(self, runner: Runner) -> None:
        place, state = runner.identity()
        folder = cache.folder() / _FOLDER
        self._path = folder / f"{digest(place)}-{digest([state, __version__])}.jsonl"
        self.facts: dict[str, Any] = {}

        def create() -> None:
            folder.mkdir()
            (folder / cache.READY).touch()

        with contextlib.suppress(Unavailable, OSError):  # without a cache, the answers last for one repair
            cache.provide(folder, lambda: cache.is_complete(folder), create, Deadline(10))
            for outdated in set(folder.glob(f"{digest(place)}-*")) - {self._path}:
                outdated.unlink()
            for line in self._path.read_bytes().splitlines():
                with contextlib.suppress(ValueError, TypeError):  # a process was killed as it wrote the line
                    self.facts.update(json.loads(line))

    def forget(self) -> None:
        self.facts.clear()
        with contextlib.suppress(OSError):
            self._path.unlink()

    def keep(self, facts: dict[str, Any]) -> None:
        self.facts |= facts
        with contextlib.suppress(OSError), self._path.open("ab", buffering=0) as file:
            file.write(f"{json.dumps(facts)}\n".encode())

"""One provider, in one release, on one device: all that verification needs to try a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from onnxfix.runtime.child import RunFailure
from onnxfix.runtime.placement import Placement
from onnxfix.runtime.runner import HOST, Backend, Feed, Installation, Runner

Run = list[Any] | RunFailure | None  # None: it neither failed nor showed anything


@dataclass(frozen=True)
class Rig:
    """This one really computes. A provider that is tried in another way overrides what differs."""

    runner: Installation
    backend: Backend = HOST
    device: str | None = None
    timer: Runner | None = None  # a process that is set up as users run it
    why_not_run: str | None = None  # if this rig is only the next best

    verb: ClassVar = "matched"  # what a success claims: "matched", "dry-run" or "built"
    has_optimizer: ClassVar = True  # so that `level` and `disabled` mean something
    is_fed: ClassVar = True  # so that it gets the copy of a model that is fit to take numbers from

    @property
    def product(self) -> str:
        return self.runner.product

    @property
    def ort(self) -> Runner:
        assert isinstance(self.runner, Runner)
        return self.runner

    @property
    def version(self) -> str:
        return self.runner.version

    @property
    def computes(self) -> bool:
        return self.verb == Rig.verb

    def __str__(self) -> str:
        return ", ".join(filter(None, [f"{self.product} {self.version}", self.device]))

    def place(self, model: Path, level: str = "all") -> Placement:
        return self.ort.place(model, self.backend, level=level)

    def attempt(self, model: Path, feeds: Sequence[Feed], level: str, disabled: Sequence[str] = ()) -> Sequence[Run]:
        """Raises `RunFailure` if the model does not load, or the process dies."""
        return self.ort.run(model, feeds, self.backend, level=level, disabled=disabled, exact_integers=True)

    def latency(self, model: Path, feed: Feed) -> float | None:
        """Seconds a run, where that says something about the user's deployment."""
        return self.timer.latency(model, feed, self.backend) if self.timer else None


class DryRig(Rig):
    """Only the shapes of its outputs are real."""

    verb = "dry-run"

    def attempt(self, model: Path, feeds: Sequence[Feed], level: str, disabled: Sequence[str] = ()) -> Sequence[Run]:
        plain = self.backend._replace(settings=())  # a capture would hide the host code of later runs
        runs = self.ort.dry_run(model, feeds, plain, level=level, disabled=disabled)
        return [[np.broadcast_to(False, shape) for shape in run] if isinstance(run, list) else run for run in runs]

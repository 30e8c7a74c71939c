"""Which runtimes a model is tried in, and which of those that were asked for cannot be had."""

import contextlib
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from onnxfix.errors import OnnxfixError
from onnxfix.graph.nodes import all_values
from onnxfix.legality import RUNTIMES, Target
from onnxfix.legality.knowledge import Feature
from onnxfix.options import DEFAULT_TIMEOUT
from onnxfix.runtimes import Runner, Runtime, Unavailable
from onnxfix.runtimes.pool import Pool
from onnxfix.runtimes.registry import reference_runtime
from onnxfix.verification import rules
from onnxfix.verification.model_under_test import ModelUnderTest

_FEW_VALUES, _FEW_BYTES = 200, 1 << 20


class Absence(NamedTuple):
    runtime: Runtime
    version: str | None  # None: whichever is installed
    reason: str


class Lineup:
    """The runners to try. They depend on the target, the options and what is installed, but not on the cache."""

    def __init__(self, target: Target, pool: Pool, model: ModelUnderTest | None = None) -> None:
        self._target, self._pool, self._model = target, pool, model
        self.named = rules.versions_to_try(target, pool.options)
        self.runners: list[Runner] = []
        self.absences: list[Absence] = []
        self._check_options()
        # A device's wheel has the CPU provider too, so installing it first saves a download.
        for runtime, version in self.named:
            self._add(runtime, version)
        for runtime, version in self.named:
            if runtime.fallback:  # it computes the outputs if the device cannot
                self._add(runtime.fallback, version)
        for runtime in RUNTIMES.values():
            is_wanted = runtime in target.runtimes and not any(runtime is other for other, _ in self.named)
            if is_wanted or runtime.is_reference or runtime.name == pool.options.device:
                self._add(runtime, None)
        self.runners.sort(key=lambda runner: not runner.runtime.is_reference)
        self._check_device()

    @cached_property
    def installed_references(self) -> list[Runner]:
        """The runners of the reference runtime, the newest first."""
        found = (runner for runner in self.runners if runner.runtime.is_reference)
        return sorted(found, key=lambda runner: runner.release.version, reverse=True)

    def reference_runners(self) -> Iterator[Runner]:
        """The installed reference runners, then the newest and oldest known releases if they may be downloaded."""
        yield from self.installed_references
        runtime, seen = reference_runtime(), {runner.release for runner in self.installed_references}
        ends = runtime.exact(runtime.versions[-1]), runtime.exact(runtime.versions[0])
        for version in ends if self._pool.options.prove and self.named else ():
            with contextlib.suppress(OnnxfixError):
                if runtime.at(version) not in seen and (runner := runtime.start(self._pool, version)):
                    yield from [runner] * (runner.release not in seen)

    def _add(self, runtime: Runtime, version: str | None) -> None:
        try:
            runner = runtime.start(self._pool, version)
        except Unavailable as obstacle:
            if not runtime.basis:  # nothing else could judge the model for it
                raise
            if (absence := Absence(runtime, version, str(obstacle))) not in self.absences:
                self.absences.append(absence)
            return
        for knowledge in self._target.knowledge:
            if runner and runner.computes and knowledge.is_live and knowledge.release == runner.release:
                runner.rounds_float32 |= not knowledge.has(Feature.FLOAT32_PRECISION)
                if self._pool.options.timeout == DEFAULT_TIMEOUT:  # or else each hang of a small model costs minutes
                    runner = runner.within(knowledge.patience * (1 + self._size))
        if runner and not any(other.runtime is runtime and str(other) == str(runner) for other in self.runners):
            self.runners.append(runner)

    @property
    def _size(self) -> float:
        """In units of a small model."""
        values = list(all_values(self._model.model.graph)) if self._model else []
        weights = sum(value.const_value.nbytes for value in values if value.const_value)
        return len(values) / _FEW_VALUES + weights / _FEW_BYTES

    def _check_options(self) -> None:
        runtimes = (*self._target.runtimes, reference_runtime())
        if (python := self._pool.options.python) and not any(one.is_in_users_python(self._pool) for one in runtimes):
            products = " or ".join(dict.fromkeys(runtime.product for runtime in runtimes))
            raise OnnxfixError(f"--python {python} cannot run {products}")

    def _check_device(self) -> None:
        if not self._pool.options.needs_gpu:
            return
        device = RUNTIMES[self._pool.options.device]
        runners = [runner for runner in self.runners if runner.runtime.kernels == device.kernels]
        if not any(runner.computes for runner in runners):
            reason = next(absence.reason for absence in self.absences if absence.runtime is device)
            raise OnnxfixError(f"--device {device.name}: {reason}. Use a GPU with onnxruntime-gpu, or --device auto")

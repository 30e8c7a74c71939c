"""Which runtimes a model is tried in, and which of those that were asked for cannot be had."""

import contextlib
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from onnxfix.errors import OnnxfixError
from onnxfix.runtime import Runner, Unavailable
from onnxfix.runtime.pool import Pool
from onnxfix.targets import PROVIDERS, Provider, Target
from onnxfix.targets.target import reference_provider
from onnxfix.verification import rules


class Absence(NamedTuple):
    provider: Provider
    version: str | None  # None: whichever is installed
    reason: str


class Lineup:
    """What is in it follows from the target, the options and what the user has installed, not from the cache."""

    def __init__(self, target: Target, pool: Pool) -> None:
        self._target, self._pool = target, pool
        self.named = rules.versions_to_try(target, pool.options)
        self.runners: list[Runner] = []
        self.absences: list[Absence] = []
        self._check_options()
        # A device's wheel has the CPU provider too, so installing it first saves a download.
        for provider, version in self.named:
            self._add(provider, version)
        for provider, version in self.named:
            if provider.fallback:  # it runs the numbers where the device cannot
                self._add(provider.fallback, version)
        for provider in PROVIDERS.values():
            is_wanted = provider in target.providers and not any(provider is other for other, _ in self.named)
            if is_wanted or provider.is_reference or provider.name == pool.options.device:
                self._add(provider, None)
        self.runners.sort(key=lambda runner: not runner.provider.is_reference)
        self._check_device()

    @cached_property
    def installed_references(self) -> list[Runner]:
        """The newest first."""
        found = (runner for runner in self.runners if runner.provider.is_reference)
        return sorted(found, key=lambda runner: runner.runtime.release, reverse=True)

    def reference_runners(self) -> Iterator[Runner]:
        """If those at hand will not do, the newest and the oldest known release are fetched where that is allowed."""
        yield from self.installed_references
        provider, seen = reference_provider(), {runner.runtime for runner in self.installed_references}
        for version in provider.range_ends() if self._pool.options.prove and self.named else ():
            with contextlib.suppress(OnnxfixError):
                if provider.at(version) not in seen and (runner := provider.start(self._pool, version)):
                    yield from [runner] * (runner.runtime not in seen)

    def _add(self, provider: Provider, version: str | None) -> None:
        try:
            runner = provider.start(self._pool, version)
        except Unavailable as obstacle:
            if (absence := Absence(provider, version, str(obstacle))) not in self.absences:
                self.absences.append(absence)
            return
        if runner and not any(other.provider is provider and str(other) == str(runner) for other in self.runners):
            self.runners.append(runner)

    def _check_options(self) -> None:
        providers = (*self._target.providers, reference_provider())
        if (python := self._pool.options.python) and not any(p.is_in_users_python(self._pool) for p in providers):
            products = " or ".join(dict.fromkeys(provider.product for provider in providers))
            raise OnnxfixError(f"--python {python} cannot run {products}")

    def _check_device(self) -> None:
        if not self._pool.options.needs_gpu:
            return
        device = PROVIDERS[self._pool.options.device]
        runners = [runner for runner in self.runners if runner.provider.kernels == device.kernels]
        if not any(runner.computes for runner in runners):
            reason = next(absence.reason for absence in self.absences if absence.provider is device)
            raise OnnxfixError(f"--device {device.name}: {reason}. Use a GPU with onnxruntime-gpu, or --device auto")

"""Tries a small model in one release, on a real device where there is one."""

import contextlib
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from onnxfix.runtime import Backend, OrtProcess, RunFailure, Unavailable, on_null_device, outputs_of
from onnxfix.runtime.runner import Feed
from onnxfix.targets import Provider
from onnxfix.targets.example import Example
from onnxfix.targets.provider import Traffic

_PROBE = Example(13, "(float[1, 1, 2, 2] x) => (y) <float[1, 1, 1, 1] w> { y = Conv(x, w) }")  # cuDNN loads late


@dataclass(frozen=True)
class Sighting:
    """What a trial showed. None stands for what it could not show."""

    failure: str | None = None
    is_stranded: bool | None = None
    shapes: list[list[int]] | None = None
    outputs: list[Any] | None = None


class Bench(contextlib.ExitStack):
    def __init__(self, runner: OrtProcess) -> None:
        super().__init__()
        self.runner = runner
        self._plugins: dict[Provider, OrtProcess] = {}
        self._has_device: dict[Provider, bool] = {}
        self._stand_in: OrtProcess | None = None

    def has_device(self, provider: Provider) -> bool:
        """A provider that has nothing to fall back on is the host's own."""
        if provider.fallback and provider not in self._has_device:
            is_real = not self._runner_for(provider).environment.null_device
            self._has_device[provider] = is_real and not self._run(_PROBE.model(), _PROBE.feeds(), provider).failure
        return self._has_device.get(provider, True)

    def sight(self, model: onnx.ModelProto, feeds: Feed, provider: Provider) -> Sighting:
        if self.has_device(provider):
            return self._run(model, feeds, provider)
        try:
            return Sighting() if provider.plugin else self._dry_run(model, feeds, provider)
        except Unavailable:
            return Sighting()

    def unoptimized(self, model: onnx.ModelProto, feeds: Feed) -> list[Any] | None:
        with _saved(model) as path, contextlib.suppress(RunFailure):
            return outputs_of(*self.runner.run(path, [feeds], level="none"))
        return None

    def _runner_for(self, provider: Provider) -> OrtProcess:
        if provider.plugin and provider not in self._plugins:
            self._plugins[provider] = self.enter_context(OrtProcess(provider.install(self.runner.version)))
        return self._plugins.get(provider, self.runner)

    def _run(self, model: onnx.ModelProto, feeds: Feed, provider: Provider) -> Sighting:
        seen, runner = Sighting(), self._runner_for(provider)
        with _saved(model) as path:
            try:
                if provider.fallback:
                    seen = _placed(runner, path, provider)
                outputs = outputs_of(*runner.run(path, [feeds], _backend(provider)))
            except RunFailure as failure:
                return replace(seen, failure=str(failure))
        return replace(seen, shapes=[list(np.shape(output)) for output in outputs], outputs=outputs)

    def _dry_run(self, model: onnx.ModelProto, feeds: Feed, provider: Provider) -> Sighting:
        if self._stand_in is None:
            self._stand_in = self.enter_context(OrtProcess(on_null_device(self.runner.environment)))
        seen = Sighting()
        with _saved(model) as path:
            try:
                seen = _placed(self._stand_in, path, provider)
                shapes = outputs_of(*self._stand_in.dry_run(path, [feeds], provider.name))
            except RunFailure as failure:
                return replace(seen, failure=str(failure))
        return replace(seen, shapes=shapes)


def _placed(runner: OrtProcess, model: Path, provider: Provider) -> Sighting:
    placement = runner.place(model, _backend(provider))
    if Traffic.UPLOAD in provider.expected:
        return Sighting(is_stranded=bool(placement.read_backs))
    return Sighting(is_stranded=bool(placement.stranded or placement.copies))


def _backend(provider: Provider) -> Backend:
    return Backend(provider.name, plugin=provider.plugin)


def by_the_standard(model: onnx.ModelProto, feeds: Feed) -> list[Any] | None:
    """What ONNX's own evaluator computes, if it can."""
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):  # it raises every kind
        return list(ReferenceEvaluator(model).run(None, dict(feeds)))
    return None


@contextlib.contextmanager
def _saved(model: onnx.ModelProto) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "example.onnx")
        path.write_bytes(model.SerializeToString())
        yield path

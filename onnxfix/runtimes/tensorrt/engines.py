"""Tries a model by building its TensorRT engine. That needs no GPU, and computes no outputs."""

import contextlib
import importlib.util
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from onnxfix.runtimes import RunFailure, Runner, Runtime, Unavailable
from onnxfix.runtimes.install.environments import Environment
from onnxfix.runtimes.pool import Pool
from onnxfix.runtimes.runner import Feed, Run
from onnxfix.runtimes.tensorrt import installation
from onnxfix.runtimes.tensorrt.installation import EngineBuilder


class EngineRunner(Runner):
    verb = "built"

    def __init__(self, runtime: Runtime, builder: EngineBuilder) -> None:
        super().__init__(runtime, builder.version)
        self.builder = builder

    @property
    def product(self) -> str:
        return self.builder.product

    def run(self, model: Path, feeds: Sequence[Feed]) -> Sequence[Run]:
        """One engine serves all the feeds. The shapes of its outputs can be compared if they are fixed."""
        least, most = profile(feeds)
        try:
            shapes = self.builder.build(model, least, most)
        except RunFailure as failure:
            if least is not most and self._builds(model, most):
                hint = "It builds for one set of sizes, which --freeze-shape fixes"
                raise RunFailure(f"{str(failure).rstrip('.')}. {hint}") from failure
            raise
        is_fixed = all(size >= 0 for shape in shapes for size in shape)
        return [[np.broadcast_to(False, shape) for shape in shapes] if is_fixed else None for _ in feeds[:1]]

    def _builds(self, model: Path, feed: Feed) -> bool:
        with contextlib.suppress(RunFailure):
            return self.builder.build(model, feed, feed) is not None
        return False


def profile(feeds: Sequence[Feed]) -> tuple[Feed, Feed]:
    """The smallest and largest feeds, for the optimization profile. A feed is kept whole, so its sizes agree."""
    tensors = [{name: item for name, item in feed.items() if isinstance(item, np.ndarray)} for feed in feeds] or [{}]

    def sizes(feed: Feed) -> list[int]:
        return [size for name in sorted(feed) for size in feed[name].shape]

    def is_within(least: Feed, most: Feed) -> bool:
        return len(sizes(least)) == len(sizes(most)) and all(np.less_equal(sizes(least), sizes(most)))

    most = max((feed for feed in tensors if is_within(tensors[0], feed)), key=sizes)
    return min((feed for feed in tensors if is_within(feed, tensors[0])), key=sizes), most


def start(runtime: Runtime, pool: Pool, version: str | None) -> Runner:
    """Start the TensorRT in `--python`, else the one in onnxfix's environment, else one from the cache."""
    if found := users(pool):
        return EngineRunner(runtime, found)
    if any(map(importlib.util.find_spec, ("tensorrt_rtx_bindings", "tensorrt_rtx", "tensorrt"))):
        with contextlib.suppress(Unavailable):  # classic TensorRT does not start without a GPU
            return EngineRunner(runtime, _started(pool, Environment()))
    if version is None:
        raise Unavailable("no TensorRT that works is installed")
    install = partial(installation.install, version, pool.options.progress)
    environment = pool.environment(f"TensorRT for RTX ({installation.TERMS})", installation.cached(version), install)
    return EngineRunner(runtime, _started(pool, environment))


def users(pool: Pool) -> EngineBuilder | None:
    """The TensorRT in the `--python` environment, if there is one."""
    try:
        return _started(pool, environment) if (environment := pool.users_environment) else None
    except Unavailable as obstacle:
        if installation.NOT_THERE in str(obstacle):
            return None
        raise


def _started(pool: Pool, environment: Environment) -> EngineBuilder:
    def start() -> EngineBuilder:
        builder = EngineBuilder(environment)
        try:
            _ = builder.version
        except RunFailure as failure:
            builder.close()
            raise Unavailable(f"{environment.python} cannot run TensorRT: {failure}") from failure
        return builder

    return pool.once((EngineBuilder, environment), start)

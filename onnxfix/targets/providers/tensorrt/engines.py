"""Tries a model by building its engine. That takes no GPU, and shows no numbers."""

import contextlib
import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxfix.runtime import Environment, RunFailure, Unavailable
from onnxfix.runtime.machines import Lab, interpreter
from onnxfix.runtime.rigs import Rig, Run
from onnxfix.runtime.runner import Feed
from onnxfix.targets.providers.tensorrt import installation, table
from onnxfix.targets.providers.tensorrt.installation import EngineBuilder


@dataclass(frozen=True)
class EngineRig(Rig):
    runner: EngineBuilder

    verb = "built"
    has_optimizer = False
    is_fed = False

    def attempt(self, model: Path, feeds: Sequence[Feed], level: str, disabled: Sequence[str] = ()) -> Sequence[Run]:
        """One engine serves all the feeds. The shapes of its outputs can be compared if they are fixed."""
        least, most = profile(feeds)
        try:
            shapes = self.runner.build(model, least, most)
        except RunFailure as failure:
            if least is not most and self._builds(model, most):
                raise RunFailure(f"{failure} It builds for one set of sizes, which --freeze-shape fixes") from failure
            raise
        is_fixed = all(size >= 0 for shape in shapes for size in shape)
        return [[np.broadcast_to(False, shape) for shape in shapes] if is_fixed else None for _ in feeds[:1]]

    def _builds(self, model: Path, feed: Feed) -> bool:
        with contextlib.suppress(RunFailure):
            return self.runner.build(model, feed, feed) is not None
        return False


def profile(feeds: Sequence[Feed]) -> tuple[Feed, Feed]:
    """The least and the greatest inputs. Both are whole feeds, since the sizes of one feed depend on each other."""
    tensors = [{name: item for name, item in feed.items() if isinstance(item, np.ndarray)} for feed in feeds] or [{}]

    def sizes(feed: Feed) -> list[int]:
        return [size for name in sorted(feed) for size in feed[name].shape]

    def is_within(least: Feed, most: Feed) -> bool:
        return len(sizes(least)) == len(sizes(most)) and all(np.less_equal(sizes(least), sizes(most)))

    most = max((feed for feed in tensors if is_within(tensors[0], feed)), key=sizes)
    return min((feed for feed in tensors if is_within(feed, tensors[0])), key=sizes), most


def rig(lab: Lab, version: str | None) -> Rig:
    """The user's own TensorRT comes first. Only `--prove` downloads one."""
    if found := users(lab):
        return EngineRig(found)
    if version is None and any(map(importlib.util.find_spec, ("tensorrt_rtx_bindings", "tensorrt_rtx", "tensorrt"))):
        return EngineRig(_started(lab, Environment()))
    wanted = version or table.version()
    environment = installation.cached(wanted) if lab.options.prove is not False else None
    if environment is None:
        if lab.options.prove is not True:
            raise Unavailable(f"--prove builds it, and fetches TensorRT for RTX for that ({installation.TERMS})")
        environment = lab.install((EngineBuilder, wanted), lambda: installation.install(wanted, lab.options.progress))
    return EngineRig(_started(lab, environment))


def users(lab: Lab) -> EngineBuilder | None:
    """The one in `--python`, if that has one."""
    if not lab.options.python:
        return None
    environment = Environment(interpreter(lab.options.python))
    try:
        return _started(lab, environment)
    except Unavailable as obstacle:
        if installation.NOT_THERE in str(obstacle):
            return None
        raise


def _started(lab: Lab, environment: Environment) -> EngineBuilder:
    def start() -> EngineBuilder:
        builder = EngineBuilder(environment, memory=lab.machines.memory)
        try:
            _ = builder.version
        except RunFailure as failure:
            builder.close()
            raise Unavailable(f"{environment.python} cannot run TensorRT: {failure}") from failure
        return builder

    builder = lab.machines.once((EngineBuilder, environment), start)
    builder.timeout = lab.options.timeout
    return builder

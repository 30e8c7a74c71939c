"""Runs a small model, and records what can be seen: a failure, stranded nodes, the outputs or only their shapes."""

import contextlib
import tempfile
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from onnxfix.recheck.variations import typed
from onnxfix.runtimes import RunFailure, Runner, outputs_of
from onnxfix.runtimes.runner import Feed
from onnxfix.runtimes.runtime import Traffic


@dataclass(frozen=True)
class Observation:
    """What one run showed. A field is None if the runner could not show it."""

    failure: str | None = None
    is_stranded: bool | None = None
    shapes: list[list[int]] | None = None
    outputs: list[Any] | None = None


def observe(runner: Runner | None, model: onnx.ModelProto, feeds: Feed) -> Observation:
    seen = Observation()
    if runner is None:
        return seen
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "example.onnx")
        path.write_bytes(model.SerializeToString())
        try:
            if runner.runtime.fallback:
                placement = runner.place(path, typed(model).graph)
                has_copies = placement.copies and Traffic.UPLOAD not in runner.runtime.traffic.expected
                seen = Observation(is_stranded=bool(placement.stranded or has_copies))
            outputs = outputs_of(*runner.run(path, [feeds]))
        except RunFailure as failure:
            return replace(seen, failure=str(failure))
    if outputs is None:
        return seen
    shapes = [list(np.shape(output)) for output in outputs]
    return replace(seen, shapes=shapes, outputs=outputs if runner.computes else None)


def by_the_standard(model: onnx.ModelProto, feeds: Feed) -> list[Any] | None:
    """What ONNX's own evaluator computes, if it can."""
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):  # it raises any type
        return list(ReferenceEvaluator(model).run(None, dict(feeds)))
    return None

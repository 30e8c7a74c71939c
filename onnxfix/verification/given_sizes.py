"""The tables let a dynamic size pass. One that the user's own inputs have is as good as fixed."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxfix.graph import dims
from onnxfix.graph.inference import infer_graph
from onnxfix.targets import Effect, Problem, legality
from onnxfix.targets.quirk import OPTIMIZER_BUG
from onnxfix.verification.inputs import Feed
from onnxfix.verification.pair import Observation, Pair
from onnxfix.verification.rigging import HOST_PROVIDER, Venue
from onnxfix.verification.subject import Subject

_WAY_AROUND = "keep to other sizes; with fixed ones, onnxfix may have a rewrite"


def known_faults(pair: Pair, result: Subject, feeds: Sequence[Feed], tried: Sequence[Venue]) -> list[Observation]:
    """Those of devices' kernels that these sizes set off, and that no trial could have shown."""
    foreseen = {problem.message for problem in pair.problems_after}
    suspects: dict[Problem, dict[str | None, tuple[ir.Node]]] = {}
    for model in _at_each_size(result, feeds):
        for node, problem in legality.survey(model, pair.target):
            if node is None or problem.is_observed or problem.message in foreseen or not _is_a_device_kernels(problem):
                continue
            shown = {venue.runtime for venue in tried if venue.rig.computes or problem.effect == Effect.FAILS}
            if (rest := problem.within(pair.target.runtimes - shown)).runtimes:
                found = replace(rest, message=f"at the sizes of your inputs, {rest.message}", is_observed=True)
                suspects.setdefault(found, {})[node.name] = (node,)
    return [Observation(problem, list(nodes.values()), _WAY_AROUND) for problem, nodes in suspects.items()]


def _is_a_device_kernels(problem: Problem) -> bool:
    """The CPU has run these inputs, so its faults have had their chance."""
    is_shared = any(runtime.provider == HOST_PROVIDER.name for runtime in problem.runtimes)
    return problem.kind in ("quirk", OPTIMIZER_BUG) and problem.effect >= Effect.WRONG and not is_shared


def _at_each_size(subject: Subject, feeds: Sequence[Feed]) -> Iterator[ir.Model]:
    declared = tuple(map(dims, subject.model.graph.inputs))
    names = [value.name or "" for value in subject.model.graph.inputs]

    def shapes(feed: Feed) -> Iterator[object]:
        for name, shape in zip(names, declared, strict=True):
            yield given.shape if isinstance(given := feed.get(name), np.ndarray) else shape

    for sizes in dict.fromkeys(tuple(shapes(feed)) for feed in feeds):
        if sizes != declared:
            model = subject.fresh_model()
            for value, shape in zip(model.graph.inputs, sizes, strict=True):
                value.shape = ir.Shape(shape) if isinstance(shape, tuple) else value.shape
            infer_graph(model.graph)
            yield model

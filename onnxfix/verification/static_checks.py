"""What can be said about a result without running it."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxfix.graph import dims, is_used, type_name
from onnxfix.graph.editor import FIRST_IR_WITH_PLAIN_INITIALIZERS
from onnxfix.legality import RUNTIMES, Effect, Problem, check
from onnxfix.legality.kinds import OPTIMIZER_BUG
from onnxfix.legality.problems import worst_effects
from onnxfix.runtimes import Runner
from onnxfix.runtimes.runner import Feed
from onnxfix.verification.model_under_test import ModelUnderTest
from onnxfix.verification.narrow_types import is_narrow
from onnxfix.verification.request import Observation, Request

_OTHER_SIZES = "keep to other sizes; with fixed ones, onnxfix may have a rewrite"


def interface_change(original: ModelUnderTest, result: ModelUnderTest) -> str | None:
    before, after = original.model.graph, result.model.graph
    if [value.name for value in before.outputs] != [value.name for value in after.outputs]:
        return f"the outputs were {[v.name for v in before.outputs]}, and are {[v.name for v in after.outputs]}"
    kept = {value.name for value in after.inputs}
    may_be_phantoms = original.model.ir_version < FIRST_IR_WITH_PLAIN_INITIALIZERS
    for value in before.inputs:
        if not (value.name in kept or value.is_initializer() or (may_be_phantoms and not is_used(value))):
            return f"the input {value.name} is gone"
    types = {value.name: type_name(value) for value in before.inputs}
    for value in after.inputs:
        if not value.is_initializer() and types.get(value.name, "absent") not in (None, type_name(value)):
            return f"the input {value.name} was {types.get(value.name, 'absent')}, and is {type_name(value)}"
    for was, now in zip(before.outputs, after.outputs, strict=True):
        if (is_narrow(was.type) or is_narrow(now.type)) and None not in (was.type, now.type) and was.type != now.type:
            return f"the output {now.name} was {type_name(was)}, and is {type_name(now)}"
    return None


def checker_objections(request: Request, result: ModelUnderTest) -> Iterator[Observation]:
    """What the targets' own checkers say, unless the tables have said already that the model fails there."""
    predicted = worst_effects(request.problems_after)
    # A checker may refuse data files that are links, which says nothing about the model.
    is_linked = any(data.is_linked for data in result.source.data_files.values())
    for runtime in request.target.runtimes if not request.target.custom_ops else ():
        releases = frozenset(
            r for r in runtime.releases() & request.target.releases if predicted.get(r) != Effect.FAILS
        )
        if releases and (refusal := runtime.objection(result.copy if is_linked else result.file)):
            yield Observation(Problem(refusal.kind, refusal.message, Effect.FAILS, releases, refusal.error))


def quirks_at_given_sizes(
    request: Request, result: ModelUnderTest, feeds: Sequence[Feed], tried: Collection[Runner]
) -> list[Observation]:
    """The known faults of a device that the sizes of the user's inputs set off, and that no run could have shown."""
    predicted = {problem.message for problem in request.problems_after}
    suspects: dict[Problem, dict[str | None, tuple[ir.Node]]] = {}
    sizes = {tuple((name, x.shape) for name, x in feed.items() if isinstance(x, np.ndarray)): None for feed in feeds}
    declared = {value.name: dims(value) for value in result.model.graph.inputs}
    for shapes in (shapes for shapes in sizes if any(declared.get(name) != shape for name, shape in shapes)):
        model = result.at_sizes(dict(shapes), keep=True)
        for node, problem in check.survey(model, request.target):
            if node is None or problem.is_observed or problem.message in predicted or not _is_device_fault(problem):
                continue
            shown = {runner.release for runner in tried if runner.computes or problem.effect == Effect.FAILS}
            if (rest := problem.within(request.target.releases - shown)).releases:
                found = replace(rest, message=f"at the sizes of your inputs, {rest.message}", is_observed=True)
                suspects.setdefault(found, {})[node.name] = (node,)
    return [Observation(problem, list(nodes.values()), _OTHER_SIZES) for problem, nodes in suspects.items()]


def _is_device_fault(problem: Problem) -> bool:
    """Whether the fault is specific to a device. One that the CPU shares would have shown in the CPU's run."""
    is_shared = any(RUNTIMES[release.runtime].is_reference for release in problem.releases)
    return problem.kind in ("quirk", OPTIMIZER_BUG) and problem.effect >= Effect.WRONG and not is_shared

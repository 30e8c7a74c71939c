"""Lowers the model's opset imports and IR version to what the target can load."""

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from onnxfix import schemas
from onnxfix.graph import all_nodes, op_name
from onnxfix.graph.nodes import all_values
from onnxfix.legality import Effect, Problem, Target, all_releases, check
from onnxfix.passes.structure.opset_mismatches import GUESSED_IMPORTS
from onnxfix.rewrite import Context, Defect, repairs

# The IR version that introduced each element type; every known release reads version 9.
_TYPES_SINCE = {"INT4": 10, "UINT4": 10, "FLOAT4E2M1": 11, "FLOAT8E8M0": 12, "INT2": 13, "UINT2": 13}
_TYPES_SINCE |= {"FLOAT6E2M3": 14, "FLOAT6E3M2": 14}
FIRST_IR_WITH_OVERLOADS = 10


@repairs
def opset_imports(context: Context) -> Iterator[Defect]:
    """Drop the opset imports that no node uses, and lower those that are newer than their nodes need.

    A model saved by ONNX Runtime imports every domain that its release knows, and an older release refuses the newer
    versions even though nothing uses them.
    """
    model = context.model
    nodes = [node for body in (model.graph, *model.functions.values()) for node in all_nodes(body)]
    used = {"", *(node.domain for node in nodes)}
    for domain, version in list(model.opset_imports.items()):
        problem = check.opset_problem(domain, version) if domain else None
        if problem and domain not in used:
            yield Defect(
                problem, mend=partial(_set_import, model, domain, None), description="Dropped the unused import."
            )
        elif problem:
            needed = max(schemas.since(op_name(node), version) or version for node in nodes if node.domain == domain)
            remaining = check.opset_problem(domain, needed)
            still_refusing = remaining.releases if remaining else frozenset()
            description = f"Lowered the import to {needed}, which has the same operators."
            mend = partial(_set_import, model, domain, needed)
            yield Defect(problem.within(problem.releases - still_refusing), mend=mend, description=description)
            if remaining:
                yield Defect(remaining, reason=f"its operators need version {needed}")
    if context.editor.changed:
        for domain in model.opset_imports.keys() - used:
            _set_import(model, domain, None)
    for domain in model.meta.get(GUESSED_IMPORTS, ()):
        model.opset_imports.pop(domain, None)


def _set_import(model: ir.Model, domain: str, version: int | None) -> None:
    for imports in (model.opset_imports, *(function.opset_imports for function in model.functions.values())):
        if version is None:
            imports.pop(domain, None)
        elif domain in imports:
            imports[domain] = version


@repairs
def ir_version(context: Context) -> Iterator[Defect]:
    """Lower the IR version to the newest that the target reads.

    `onnx.helper.make_model` writes the newest IR version, whatever the model uses. The version is never lowered below
    what the model's element types and function overloads need.
    """
    model = context.model
    if context.editor.changed:  # a rewrite may have brought in a newer type
        model.ir_version = max(model.ir_version, _needed_ir_version(model)[0])
    if not context.target.minds(problem := too_new(model.ir_version, context.target)):
        yield Defect(problem)
        return
    readable = min(context.target.newest_ir(release) for release in problem.releases & context.target.releases)
    needed, feature = _needed_ir_version(model)
    lowered = max(readable, min(needed, model.ir_version))
    remaining = too_new(lowered, context.target)
    mend = partial(setattr, model, "ir_version", lowered)
    cured = problem.within(problem.releases - remaining.releases)
    yield Defect(cured, mend=mend, description=f"Lowered the IR version to {lowered}.")
    yield Defect(remaining, reason=f"the model uses {feature}")


def too_new(version: int, target: Target) -> Problem:
    refusing = frozenset(release for release in all_releases() if version > target.newest_ir(release))
    error = f"Unsupported model IR version: {version}"
    return Problem("ir-version", f"IR version {version} is too new", Effect.FAILS, refusing, error)


def _needed_ir_version(model: ir.Model) -> tuple[int, str]:
    """The lowest IR version that the model's features allow, and the feature that requires it."""
    graphs = (model.graph, *(function.graph for function in model.functions.values()))
    kinds = (value.type for graph in graphs for value in all_values(graph))
    names = {dtype.name for dtype in {kind.dtype for kind in kinds if isinstance(kind, ir.TensorType)}}
    features = [(_TYPES_SINCE[name], f"the type {name.lower()}") for name in names & _TYPES_SINCE.keys()]
    if any(function.overload for function in model.functions.values()):
        features.append((FIRST_IR_WITH_OVERLOADS, "function overloads"))
    return max(features, default=(0, ""))

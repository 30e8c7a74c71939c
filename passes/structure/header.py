"""The model's stamps: its opset imports and its IR version."""

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from onnxfix import schemas
from onnxfix.graph import all_nodes, op_name
from onnxfix.graph.nodes import all_values
from onnxfix.legality import RUNTIMES, Effect, Problem, Release, all_releases, check
from onnxfix.passes.structure.opset_mismatches import GUESSED_IMPORTS
from onnxfix.rewrite import Context, Defect, repairs

# The IR version that introduced each element type; every known release reads version 9.
_TYPES_SINCE = {"INT4": 10, "UINT4": 10, "FLOAT4E2M1": 11, "FLOAT8E8M0": 12, "INT2": 13, "UINT2": 13}
_TYPES_SINCE |= {"FLOAT6E2M3": 14, "FLOAT6E3M2": 14}
_OVERLOADS_SINCE = 10


@repairs
def opset_imports(context: Context) -> Iterator[Defect]:
    """Drop the opset imports that no node uses, and lower those that are newer than their nodes need.

    A model saved by ONNX Runtime imports every domain that its release knows, and an older release refuses the newer
    stamps even though nothing uses them.
    """
    model = context.model
    nodes = [node for body in (model.graph, *model.functions.values()) for node in all_nodes(body)]
    used = {"", *(node.domain for node in nodes)}
    for domain, version in list(model.opset_imports.items()):
        problem = check.opset_problem(domain, version) if domain else None
        if problem and domain not in used:
            yield Defect(problem, mend=partial(_stamp, model, domain, None), description="Dropped the unused import.")
        elif problem:
            needed = max(schemas.since(op_name(node), version) or version for node in nodes if node.domain == domain)
            left = check.opset_problem(domain, needed)
            stays = left.releases if left else frozenset()
            description = f"Lowered the import to {needed}, which has the same operators."
            mend = partial(_stamp, model, domain, needed)
            yield Defect(problem.within(problem.releases - stays), mend=mend, description=description)
            if left:
                yield Defect(left, reason=f"its operators need version {needed}")
    if context.editor.changed:
        for domain in model.opset_imports.keys() - used:
            _stamp(model, domain, None)
    for domain in model.meta.get(GUESSED_IMPORTS, ()):
        model.opset_imports.pop(domain, None)


def _stamp(model: ir.Model, domain: str, version: int | None) -> None:
    for imports in (model.opset_imports, *(function.opset_imports for function in model.functions.values())):
        if version is None:
            imports.pop(domain, None)
        elif domain in imports:
            imports[domain] = version


@repairs
def ir_version(context: Context) -> Iterator[Defect]:
    """Lower the IR version to the newest that the target reads.

    `onnx.helper.make_model` stamps the newest version, whatever the model uses. The stamp stays as high as the
    model's element types and function overloads need.
    """
    model = context.model
    if context.editor.changed:  # a rewrite may have brought in a newer type
        model.ir_version = max(model.ir_version, _needed(model)[0])
    if not context.target.minds(problem := _too_new(model.ir_version)):
        yield Defect(problem)
        return
    readable = min(_newest_ir(release) for release in problem.releases & context.target.releases)
    needed, feature = _needed(model)
    lowered = max(readable, min(needed, model.ir_version))
    left = _too_new(lowered)
    mend = partial(setattr, model, "ir_version", lowered)
    cured = problem.within(problem.releases - left.releases)
    yield Defect(cured, mend=mend, description=f"Lowered the IR version to {lowered}.")
    yield Defect(left, reason=f"the model uses {feature}")


def _newest_ir(release: Release) -> int:
    return RUNTIMES[release.runtime].newest_ir(release.version)


def _too_new(version: int) -> Problem:
    refusing = frozenset(release for release in all_releases() if version > _newest_ir(release))
    error = f"Unsupported model IR version: {version}"
    return Problem("ir-version", f"IR version {version} is too new", Effect.FAILS, refusing, error)


def _needed(model: ir.Model) -> tuple[int, str]:
    graphs = (model.graph, *(function.graph for function in model.functions.values()))
    kinds = (value.type for graph in graphs for value in all_values(graph))
    names = {dtype.name for dtype in {kind.dtype for kind in kinds if isinstance(kind, ir.TensorType)}}
    features = [(_TYPES_SINCE[name], f"the type {name.lower()}") for name in names & _TYPES_SINCE.keys()]
    if any(function.overload for function in model.functions.values()):
        features.append((_OVERLOADS_SINCE, "function overloads"))
    return max(features, default=(0, ""))

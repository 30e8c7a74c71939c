"""Removes the Casts to float32 that ONNX Runtime's CPU provider leaves in a float16 model that it saves."""

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from onnxfix import schemas
from onnxfix.graph import Editor, all_nodes, op_name, origin, subgraphs
from onnxfix.graph.vendor_schemas import newest_schema
from onnxfix.legality import Effect, Problem, Release, Target, Trait, check, releases_with, validity
from onnxfix.passes.float16.retyping import FLOAT, HALF, Retyper, drafted_in_float16, operands_to_retype
from onnxfix.rewrite import Context, Defect, repairs
from onnxfix.signatures import parameter_at

# ONNX Runtime's prefixes for the float32 copy of a float16 value: in 1.16, in later releases, and for a weight.
_WIDENED_PREFIXES = ("InsertedCast_", "InsertedPrecisionFreeCast_", "FusedBack_")

_PROBLEM = Problem(
    "saved-optimized",
    "this float16 model was saved on the CPU, and computes in float32 since",
    Effect.HINT,
    releases_with(Trait.PREFERS_FLOAT16),
)


@repairs
def restore_float16(context: Context) -> Iterator[Defect]:
    """Compute in float16 again, as the model did before ONNX Runtime saved it.

    The CPU provider runs float16 operators in float32, between Casts named `InsertedPrecisionFreeCast`, and a saved
    model keeps them. It still runs everywhere, only slower than it could on a GPU, so this is a hint and changes the
    model only with `--allow-lossy`. What the author kept in float32 stays in float32.
    """
    if not context.target.minds(_PROBLEM):
        return
    widened = [node for node in all_nodes(context.model.graph) if _was_float16(node)]
    if restorable := [node for node in widened if _runs_as_well_in_float16(node, context.editor.opset, context.target)]:
        mend = partial(_restore, context.editor, restorable)
        yield Defect(_PROBLEM, mend=mend, loss="it rounds to float16 again after every operator")


def _is_widened(value: ir.Value | None) -> bool:
    return value is not None and value.dtype == FLOAT and (value.name or "").startswith(_WIDENED_PREFIXES)


def _was_float16(node: ir.Node) -> bool:
    if not node.outputs or not _is_widened(node.outputs[0]) or origin(node) or subgraphs(node):
        return False
    return op_name(node) != "Cast" and any(map(_is_widened, node.inputs)) and not validity.malformation(node)


def _runs_as_well_in_float16(node: ir.Node, opset: int, target: Target) -> bool:
    def failing_releases(candidate: ir.Node) -> set[Release]:
        return {release for problem in check.problems(candidate, opset, target) for release in problem.releases}

    with drafted_in_float16(node, opset, _narrowed_inputs(node, opset)) as narrow:
        return narrow.outputs[0].dtype == HALF and failing_releases(narrow) & target.releases <= failing_releases(node)


def _restore(editor: Editor, nodes: list[ir.Node]) -> None:
    """`merge_casts` removes the Casts that are not needed."""
    retyper = Retyper(editor, HALF)
    for node in nodes:
        retyper.retype(node, _narrowed_inputs(node, editor.opset))


def _narrowed_inputs(node: ir.Node, opset: int) -> list[int]:
    """The positions of the inputs that were float16, or that must have the first output's type."""
    schema = schemas.standard_schema(op_name(node), opset) or newest_schema(op_name(node), node.version or 1)
    return [
        at
        for at in operands_to_retype(node, opset, HALF)
        if _is_widened(node.inputs[at]) or (schema and parameter_at(schema.inputs, at).type == schema.outputs[0].type)
    ]

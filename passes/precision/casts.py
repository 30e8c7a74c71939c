"""The Casts that neighbouring rewrites leave back to back."""

import onnx_ir as ir

from onnxfix.graph import Builder, Editor, consumers, op_name, origin
from onnxfix.graph.chains import barrier
from onnxfix.legality import Trait, releases_with, validity
from onnxfix.passes.precision.type_ranges import FLOATS, HALVES, INTEGERS, ORDINARY, can_skip
from onnxfix.rewrite import Context, tidies

STAYS = "onnxfix.stays"  # in the `meta` of a Cast that is there for where it runs

# A difference in the last place can change the answer of these outright.
_DISCONTINUOUS = frozenset(
    "ArgMax ArgMin Cast Ceil Equal Floor Greater GreaterOrEqual Hardmax IsInf Less LessOrEqual Mod NonZero Round Sign "
    "TopK Unique".split()
)


@tidies
def merge_casts(context: Context) -> None:
    """Remove the Casts that rewrites left back to back.

    Two neighbours that now run in float32 pass their result on without rounding it to float16 in between. A Cast that
    makes an integer wrap stays, and so does any rounding that the original model asked for.
    """
    for node in context.editor.nodes("Cast"):
        if (first := _cast_before(node)) and (origin(first) or origin(node)) and _is_redundant(first, node):
            _skip(context.editor, first, node)


@tidies
def protect_wrapping_casts(context: Context) -> None:
    """Keep ONNX Runtime from merging two Casts, of which one makes an integer wrap.

    The oldest release takes any Cast between two integer types for lossless, and drops it when another Cast follows.
    Every release goes from a float straight to the narrower of two integer types, where a GPU saturates.
    """
    releases = context.target.releases
    for node in context.editor.nodes("Cast"):
        if (first := _cast_before(node)) is None:
            continue
        op, (x,) = Builder(context.editor.opset), first.outputs
        if releases & releases_with(Trait.DROPS_WRAPPING_CASTS) and origin(first) and _wraps(first):
            copy = op.Reshape(x, op.Shape(x))
        elif (
            releases & releases_with(Trait.MERGES_CASTS)
            and origin(first) != origin(node)
            and would_saturate(x, node.outputs[0].dtype)
        ):
            copy = barrier(op, x)
        else:
            continue
        context.editor.insert(op.take(), before=node)
        context.editor.set_input(node, 0, copy)


def would_saturate(x: ir.Value, dtype: ir.DataType | None) -> bool:
    """Whether ONNX Runtime would replace a Cast of this int32 by one of the float that it was cast from."""
    cast = x.producer()
    source = cast.inputs[0] if cast and op_name(cast) == "Cast" else None
    is_narrowed = x.dtype == ir.DataType.INT32 and dtype in INTEGERS and dtype.bitwidth < 32
    return is_narrowed and source is not None and source.dtype in FLOATS


def _wraps(cast: ir.Node) -> bool:
    return all(value is not None and value.dtype in INTEGERS for value in (cast.inputs[0], cast.outputs[0]))


def _cast_before(node: ir.Node) -> ir.Node | None:
    first = node.inputs[0].producer() if op_name(node) == "Cast" and node.inputs and node.inputs[0] else None
    if first is None or op_name(first) != "Cast" or validity.damage(first) or validity.damage(node):
        return None
    values = first.inputs[0], first.outputs[0], node.outputs[0]
    return first if all(value is not None and value.dtype in ORDINARY for value in values) else None


def _is_redundant(cast: ir.Node, following: ir.Node) -> bool:
    """Whether the Cast that follows may read this one's input instead."""
    source, result = cast.inputs[0], cast.outputs[0]
    assert source is not None and source.dtype is not None and result.dtype is not None
    if cast.meta.get(STAYS):
        return False
    if can_skip(cast, following.outputs[0].dtype):
        return True
    producer = source.producer()
    ends_a_rewrite = producer is not None and origin(cast) is not None and origin(producer) is origin(cast)
    only_rounds = source.dtype == ir.DataType.FLOAT and result.dtype in HALVES
    return ends_a_rewrite and only_rounds and all(map(_begins_smooth_rewrite, consumers(result)))


def _begins_smooth_rewrite(node: ir.Node) -> bool:
    if op_name(node) != "Cast" or origin(node) is None or node.outputs[0].dtype != ir.DataType.FLOAT:
        return False
    readers = consumers(node.outputs[0])
    return all(origin(reader) is origin(node) and op_name(reader) not in _DISCONTINUOUS for reader in readers)


def _skip(editor: Editor, first: ir.Node, second: ir.Node) -> None:
    source = first.inputs[0]
    assert source is not None and source.dtype is not None
    if source.dtype == second.outputs[0].dtype and editor.bypass(second, source):
        return
    editor.set_input(second, 0, source)

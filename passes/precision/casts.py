"""Merges the consecutive Casts that rewrites leave, and keeps ONNX Runtime from merging those that must stay."""

import onnx_ir as ir

from onnxfix.graph import Builder, Editor, consumers, op_name, origin
from onnxfix.graph.chains import barrier
from onnxfix.legality import Trait, releases_with, validity
from onnxfix.passes.precision.type_ranges import FLOATS, HALVES, INTEGERS, ORDINARY, can_skip
from onnxfix.rewrite import Context, tidies

# This key in a Cast's `meta` says that the Cast decides where nodes run, and must not be merged away.
STAYS = "onnxfix.stays"

# A rounding difference in the input of these operators can change their result completely.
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
            _bypass_first(context.editor, first, node)


@tidies
def protect_wrapping_casts(context: Context) -> None:
    """Keep ONNX Runtime from merging two Casts, of which one makes an integer wrap.

    The oldest release treats any Cast between two integer types as lossless, and drops it when another Cast follows.
    Every release merges a Cast from a float to an integer type with a Cast to a narrower one, and a GPU then saturates
    where the model would wrap.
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
    """Whether `x` is an int32 cast from a float, and ONNX Runtime would merge that Cast with a narrowing to `dtype`."""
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
    """Whether `following` may read the input of `cast` instead of its output."""
    source, result = cast.inputs[0], cast.outputs[0]
    assert source is not None and source.dtype is not None and result.dtype is not None
    if cast.meta.get(STAYS):
        return False
    if can_skip(cast, following.outputs[0].dtype):
        return True
    producer = source.producer()
    ends_a_rewrite = producer is not None and origin(cast) is not None and origin(producer) is origin(cast)
    only_rounds = source.dtype == ir.DataType.FLOAT and result.dtype in HALVES
    return ends_a_rewrite and only_rounds and all(map(_begins_continuous_rewrite, consumers(result)))


def _begins_continuous_rewrite(node: ir.Node) -> bool:
    """Whether the node is a rewrite's Cast to float32, read only by continuous operators of the same rewrite."""
    if op_name(node) != "Cast" or origin(node) is None or node.outputs[0].dtype != ir.DataType.FLOAT:
        return False
    readers = consumers(node.outputs[0])
    return all(origin(reader) is origin(node) and op_name(reader) not in _DISCONTINUOUS for reader in readers)


def _bypass_first(editor: Editor, first: ir.Node, second: ir.Node) -> None:
    source = first.inputs[0]
    assert source is not None and source.dtype is not None
    if source.dtype == second.outputs[0].dtype and editor.bypass(second, source):
        return
    editor.set_input(second, 0, source)

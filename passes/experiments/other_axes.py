"""Rewrites that run the same operator on transposed tensors, or on tensors with an extra axis."""

from collections.abc import Iterator

import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, attribute, dims, need_constant, need_rank, wants
from onnxfix.graph.terms import Term, check_axis, operands
from onnxfix.legality.conditions.axes import BROADCASTING
from onnxfix.legality.kinds import OBSERVED
from onnxfix.rewrite import rewrites

_LAST_BY_DEFAULT = ("Hardmax", "LogSoftmax", "LpNormalization", "Softmax", "TopK")
_WITH_ONE_TENSOR = (*_LAST_BY_DEFAULT, "ArgMax", "ArgMin", "CumSum", "Split")
_UNIT_WINDOW = {"dilations": 1, "kernel_shape": 1, "output_padding": 0, "output_shape": 1, "strides": 1}


@rewrites(*_WITH_ONE_TENSOR, "Concat", "GatherElements", "ScatterElements", opset=18, only_for=OBSERVED)
def work_along_another_axis(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Transpose the axis that the operator works along to the end, or to the front.

    Kernels have separate code for the innermost axis.
    """
    rank = need_rank(node.inputs[0])
    if node.op_type == "CumSum":
        axis = check_axis(need_constant(node.inputs[1], "axis").item(), rank)
    else:
        axis = check_axis(attribute(node, "axis", -1 if node.op_type in _LAST_BY_DEFAULT else 0), rank)
    count = 1 if node.op_type in _WITH_ONE_TENSOR else len(node.inputs)
    for other in sorted({0, rank - 1} - {axis}, reverse=True):
        swap = [{axis: other, other: axis}.get(position, position) for position in range(rank)]
        swapped = [op.Transpose(x, perm=swap) for x in node.inputs[:count]]
        if node.op_type == "CumSum":
            results = op.like(node, [*swapped, op.const(other)])
        else:
            results = op.like(node, [*swapped, *node.inputs[count:]], axis=other, keepdims=None)
        restored = [op.Transpose(y, perm=swap) for y in results]
        yield restored if attribute(node, "keepdims", 1) else op.Squeeze(restored[0], [axis])


@rewrites("Concat", *BROADCASTING, only_for=OBSERVED)
def work_on_rows(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Reshape the vectors to rows, and the result back.

    OpenCV 4 holds some vectors as columns and others as rows. It does not join the one kind to the other, and repeats
    the first element of a column that it adds a scalar to.
    """
    (length, *others), is_concat = dims(node.outputs[0]) or (None,), node.op_type == "Concat"
    if isinstance(length, int) and length > 1 and not others and not attribute(node, "broadcast"):
        rows = [op.Reshape(value, [1, -1]) for value in node.inputs if not is_concat or dims(value) != (0,)]
        yield op.Reshape(op.like(node, rows, **({"axis": 1} if is_concat else {}))[0], [-1])


@rewrites("AveragePool", "Conv", "ConvInteger", "ConvTranspose", "LpPool", "MaxPool", opset=18, only_for=OBSERVED)
def add_spatial_axis(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Slide the window over one more axis, of size 1.

    Kernels have separate code for one, two and three spatial axes.
    """
    x, *others = operands(op, node, len(node.inputs))
    if x.rank in (3, 4) and not wants(node, 1):
        extended = {name: [unit, *given] for name, unit in _UNIT_WINDOW.items() if (given := attribute(node, name))}
        if pads := attribute(node, "pads"):
            extended["pads"] = [0, *pads[: len(pads) // 2], 0, *pads[len(pads) // 2 :]]
        unsqueezed: list[Term] = [term.Unsqueeze([2]) for term in (x, *others[:1])]
        yield [
            op.Squeeze(op.like(node, [*unsqueezed, *others[1:]], **extended)[0], [2]),
            *[None] * len(node.outputs[1:]),
        ]

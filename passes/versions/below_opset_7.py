"""Opset steps that upgrade a model to opset 7, the oldest that ONNX Runtime supports. None of them downgrades."""

import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, attribute, dims, inputs, need_constant, need_rank, rank
from onnxfix.passes.versions.shared_steps import attribute_to_input, refuse, without
from onnxfix.rewrite import Step, Unsupported
from onnxfix.rewrite.opset_steps import Conversion

_HAD_CONSUMED_INPUTS = (
    "Abs Add BatchNormalization Ceil Clip Div Dropout Elu Exp Floor HardSigmoid InstanceNormalization LeakyRelu Log "
    "Max Mean Min Mul Neg PRelu Reciprocal Relu Sigmoid Sqrt Sub Sum Tanh"
)


def _upgrade_only(ops: str, version: int, up: Conversion | None = None) -> Step:
    return Step(ops, version, down=refuse("onnxfix writes no operator of an opset before 7"), up=up)


def _with_defaults(**old_defaults: float) -> Conversion:
    return lambda op, node: op.like(node, None, **{k: attribute(node, k, v) for k, v in old_defaults.items()})


def _with_trailing_ones(op: Builder, value: ir.Value, count: int) -> ir.Value:
    return op.Unsqueeze(value, axes=range(need_rank(value), need_rank(value) + count)) if count > 0 else value


def _broadcast_from_the_back(op: Builder, node: ir.Node) -> Outputs | None:
    """Before opset 7, the second operand is aligned at `axis`. From then on, it is aligned at the last axis."""
    a, b = inputs(node, 2)
    if attribute(node, "broadcast") and (axis := attribute(node, "axis")) is not None:
        b = _with_trailing_ones(op, b, need_rank(a) - axis % max(need_rank(a), 1) - need_rank(b))
    return op.like(node, [a, b], axis=None, broadcast=None)


def _slope_on_channels(op: Builder, node: ir.Node) -> Outputs | None:
    x, slope = inputs(node, 2)
    if need_rank(slope, "slope") != 1 or dims(slope) == (1,) or rank(x) in (1, 2):
        return None
    return op.PRelu(x, _with_trailing_ones(op, slope, need_rank(x) - 2))


def _at_inference(op: Builder, node: ir.Node) -> Outputs | None:
    if not attribute(node, "is_test"):
        raise Unsupported(f"{node.op_type} has no is_test=0, which asks for training, from opset 7 on")
    return without(op, node, "is_test")


def _whole_power(op: Builder, node: ir.Node) -> Outputs:
    if not (power := attribute(node, "p", 2.0)).is_integer():
        raise Unsupported(f"{node.op_type} takes only a whole p from opset 2 on")
    return op.like(node, p=int(power))


def _split_by_attribute(op: Builder, node: ir.Node) -> Outputs | None:
    x, sizes = inputs(node, 2)
    return None if sizes is None else op.like(node, [x], split=need_constant(sizes, "split").astype(int).tolist())


def _tile_by_repeats(op: Builder, node: ir.Node) -> Outputs:
    x, tiles, axis = inputs(node, 3)
    repeats = [1] * need_rank(x)
    repeats[int(need_constant(axis, "axis").item())] = int(need_constant(tiles, "count").item())
    return op.Tile(x, repeats)


def _upsample_by_scales(op: Builder, node: ir.Node) -> Outputs:
    scales = [1.0, 1.0, attribute(node, "height_scale"), attribute(node, "width_scale")]
    return op.Upsample(node.inputs[0], scales=scales, mode=attribute(node, "mode", "nearest").removeprefix("bi"))


def _cast_by_number(op: Builder, node: ir.Node) -> Outputs:
    """A Cast that a pass has emitted has the number already."""
    to = attribute(node, "to")
    return op.like(node, to=ir.DataType[to] if isinstance(to, str) else to)


STEPS = [
    _upgrade_only("GlobalLpPool LpPool", 2, _whole_power),
    _upgrade_only("Pad", 2, lambda op, node: op.like(node, paddings=None, pads=attribute(node, "paddings"))),
    _upgrade_only("Split", 2, _split_by_attribute),
    _upgrade_only("GRU", 3),
    _upgrade_only("Concat", 4, _with_defaults(axis=1)),
    _upgrade_only("Reshape", 5, attribute_to_input("shape")),
    _upgrade_only(_HAD_CONSUMED_INPUTS + " Gemm", 6),
    _upgrade_only("Cast", 6, _cast_by_number),
    _upgrade_only("Selu", 6, _with_defaults(alpha=1.6732, gamma=1.0507)),
    _upgrade_only("Tile", 6, _tile_by_repeats),
    _upgrade_only("Add And Div Equal Greater Less Mul Or Pow Sub Xor", 7, _broadcast_from_the_back),
    _upgrade_only("AveragePool GRU LSTM RNN", 7),
    _upgrade_only("BatchNormalization Dropout", 7, _at_inference),
    _upgrade_only("Gemm", 7, lambda op, node: without(op, node, "broadcast")),
    _upgrade_only("PRelu", 7, _slope_on_channels),
    _upgrade_only("Upsample", 7, _upsample_by_scales),
]

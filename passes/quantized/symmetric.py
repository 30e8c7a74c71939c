"""Quantizers for a target that takes only signed codes around a zero point of 0."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfix.graph import (
    Builder,
    Editor,
    attribute,
    constant,
    consumers,
    inputs,
    is_used,
    label,
    need_dtype,
    op_name,
    rank,
    stored_tensor,
)
from onnxfix.graph.nodes import release
from onnxfix.graph.values import Array
from onnxfix.passes.kernels.element_types import KEEPS_EVERY_VALUE
from onnxfix.passes.quantized.linear import dequantized, quantized
from onnxfix.passes.quantized.scaling import BYTES, FLOAT, derived, is_single
from onnxfix.rewrite import Context, Defect, Unsupported, repairs
from onnxfix.targets import legality
from onnxfix.targets.providers.tensorrt.quirks.quantized import QUANTIZED_FORM

_INT4, _INT8 = ir.DataType.INT4, ir.DataType.INT8
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_NEW_STEPS = "it quantizes to other steps, up to twice as coarse"


class _Form(NamedTuple):
    description: str
    write: Callable[[Builder, ir.Node], ir.Value]
    loss: str | None = None
    caveat: str | None = None


@repairs
def symmetric_quantizers(context: Context) -> Iterator[Defect]:
    """Give QuantizeLinear and DequantizeLinear signed codes and a zero point of 0, or else compute them in floats.

    Codes that lie around their zero point are shifted, which is exact: uint8 around 128 becomes int8, and uint4 around
    8 becomes int4. An int32 bias becomes a float. Any other tensor is rounded to the same steps by plain arithmetic,
    so its layer no longer runs in integers. With `--allow-lossy` it is quantized anew, over a symmetric range.
    """
    # From the back, so that a DequantizeLinear still finds the QuantizeLinear before it.
    for node, problem in reversed(list(legality.of_kind(QUANTIZED_FORM, context.model, context.target))):
        if node.graph is None or _awaits_neighbours(node, context):
            continue
        if is_used(node.outputs[0]):
            form = _form_for(node, context.options.allow_lossy)
            mend = partial(_replace, context.editor, node, form)
            yield Defect(problem, label(node), mend, loss=form.loss, description=form.description, caveat=form.caveat)
        else:
            context.editor.remove([node])


def _awaits_neighbours(node: ir.Node, context: Context) -> bool:
    """An integer layer that the target lacks is about to become a pair of quantizers for this one to meet."""
    others = consumers(node.outputs[0]) if node.op_type == "QuantizeLinear" else [inputs(node, 3)[0].producer()]
    found = (legality.problems(other, other.version or 1, context.target) for other in others if other)
    return any(context.target.minds(one) and not one.is_regional for problems in found for one in problems)


def _replace(editor: Editor, node: ir.Node, form: _Form) -> None:
    op = Builder(max(editor.opset, 13))
    try:
        editor.replace(node, op.draft(node, form.write(op, node)))
    finally:
        release(op.take())


def _form_for(node: ir.Node, may_lose: bool) -> _Form:
    description = "Compute it in floats, with the same rounding. Its layer no longer runs in integers."
    in_floats = _Form(description, _by_arithmetic, caveat="a NaN no longer becomes a number")
    codes, scale, zero_point = inputs(node, 3)
    if node.op_type == "QuantizeLinear" or (zero_point is not None and stored_tensor(zero_point) is None):
        return in_floats
    if not need_dtype(codes).is_integer():
        return in_floats
    if stored_tensor(codes) is not None:
        if rank(codes) == 0 or codes.dtype.bitwidth > 8:
            return _Form("Store it as a float.", _as_constant if stored_tensor(scale) else _by_arithmetic)
        if _signed_type(node):
            return _Form("Shift its codes so that they are signed, with a zero point of 0.", _shifted_weight)
        is_for_layers = all(map(_is_integer_layer, consumers(node.outputs[0])))
        may_change = is_for_layers and stored_tensor(scale) and not attribute(node, "block_size")
        anew = _Form("Quantize the weight anew, symmetrically.", _requantized_weight, _NEW_STEPS)
    else:
        step = constant(scale) if is_single(scale) else None
        may_change = step is not None and step.item() > 0 and codes.dtype in BYTES and rank(codes) != 0
        if may_change and _reach(node) == (-128, 127):
            return _Form("Quantize to int8 around 0, in place of uint8 around 128.", _requantized)
        may_change = may_change and codes.producer() is not None and not node.outputs[0].is_graph_output()
        anew = _Form("Quantize the tensor anew, symmetrically.", _requantized, _NEW_STEPS)
    if not may_change:
        return in_floats
    return anew if may_lose else in_floats._replace(description=f"{description} With --allow-lossy it would.")


def _is_integer_layer(node: ir.Node) -> bool:
    """Whether its input is quantized in the model, so that a symmetric weight lets it run in integers."""
    source = inputs(node, 3)[0].producer() if op_name(node) in _LAYERS else None
    return source is not None and op_name(source) == "DequantizeLinear" and inputs(source, 3)[0].producer() is not None


def _by_arithmetic(op: Builder, node: ir.Node) -> ir.Value:
    if node.op_type == "QuantizeLinear":
        codes = quantized(op, node)
        if cast := codes.producer():
            cast.meta[KEEPS_EVERY_VALUE] = need_dtype(codes).is_integer()
        return codes
    codes, scale, zero_point = inputs(node, 3)
    if (tensor := stored_tensor(codes)) is not None and codes.dtype == ir.DataType.UINT8:  # it stays 8 bits wide
        codes = derived(op, tensor, _INT8, tensor.shape.numpy(), lambda array: array.astype(np.int16) - 128)
        zero_point = op.const(-128, FLOAT) if zero_point is None else op.Sub(op.cast(zero_point, FLOAT), 128)
        zero_point = zero_point if is_single(scale) else op.Expand(zero_point, op.Shape(scale))
    y = dequantized(op, codes, scale, zero_point, attribute(node, "axis", 1), attribute(node, "block_size", 0))
    return op.cast(y, need_dtype(node.outputs[0]))


def _reach(node: ir.Node) -> tuple[int, int]:
    """The lowest and the highest code, counted from the zero point."""
    codes, _, zero_point = inputs(node, 3)
    zero = 0 if zero_point is None else int(_stored(zero_point).item())
    return codes.dtype.min - zero, codes.dtype.max - zero


def _requantized(op: Builder, node: ir.Node) -> ir.Value:
    """A new pair of quantizers, straight on what the old pair quantized if it has equal parameters."""
    codes, scale, _ = inputs(node, 3)
    (lowest, highest), step, source = _reach(node), _stored(scale).reshape(()), codes.producer()
    is_exact = (lowest, highest) == (-128, 127)
    if source and op_name(source) == "QuantizeLinear" and _parameters(source) == _parameters(node):
        x = op.cast(source.inputs[0], scale.dtype)
        x = x if is_exact else op.Clip(x, op.const(lowest * step, x.dtype), op.const(highest * step, x.dtype))
    else:
        x = op.cast(_by_arithmetic(op, node), scale.dtype)
    new = op.const(step if is_exact else float(step) * max(-lowest, highest) / 127, scale.dtype), op.const(0, _INT8)
    return op.cast(op.DequantizeLinear(op.QuantizeLinear(x, *new), *new), need_dtype(node.outputs[0]))


def _parameters(node: ir.Node) -> object:
    _, scale, zero_point = inputs(node, 3)
    known = [constant(scale), np.zeros(()) if zero_point is None else constant(zero_point)]
    return [None if array is None else array.ravel().tolist() for array in known], attribute(node, "precision")


def _stored(value: ir.Value) -> Array:
    if (array := constant(value)) is None:
        raise Unsupported("its scale or zero point is only known at run time")
    return array


def _spread(node: ir.Node, parameter: Array, shape: tuple[int, ...]) -> Array:
    """A scale or a zero point, so that it broadcasts against the codes."""
    if parameter.size == 1:
        return parameter.reshape(())
    axis = attribute(node, "axis", 1) % len(shape)
    if block_size := attribute(node, "block_size"):
        return np.asarray(parameter.take(np.arange(shape[axis]) // block_size, axis))
    return parameter.reshape(-1, *[1] * (len(shape) - axis - 1))


def _centring(node: ir.Node, *, by_sign: bool) -> Callable[[Array], Array]:
    """Takes the zero point off the codes, and with `by_sign` gives them the sign of their scale."""
    _, scale, zero_point = inputs(node, 3)
    zeros = np.zeros((), np.int16) if zero_point is None else _stored(zero_point).astype(np.int16)
    signs = np.sign(_stored(scale).astype(np.float32)) if by_sign and stored_tensor(scale) else np.ones(())
    return lambda codes: (
        (codes.astype(np.int16) - _spread(node, zeros, codes.shape))
        * _spread(node, signs.astype(np.int16), codes.shape)
    )


def _signed_type(node: ir.Node) -> ir.DataType | None:
    """The narrowest that holds a weight's codes around 0. Only int4 may have scales that are not positive."""
    codes = _stored(inputs(node, 3)[0])
    may_stay_narrow = need_dtype(node.inputs[0]).bitwidth == 4 and codes.size % 2 == 0
    for dtype in [_INT4] * may_stay_narrow + [_INT8]:
        centred = _centring(node, by_sign=dtype == _INT8)(codes)
        if dtype.min <= centred.min(initial=0) and centred.max(initial=0) <= dtype.max:
            return dtype
    return None


def _as_constant(op: Builder, node: ir.Node) -> ir.Value:
    codes, scale, zero_point = inputs(node, 3)
    values = _stored(codes).astype(np.int64)
    if zero_point is not None:
        values = values - _spread(node, _stored(zero_point).astype(np.int64), values.shape)
    steps = _spread(node, _stored(scale).astype(np.float32), values.shape)
    return op.const(values.astype(np.float32) * steps, need_dtype(node.outputs[0]))


def _shifted_weight(op: Builder, node: ir.Node) -> ir.Value:
    codes, scale, _ = inputs(node, 3)
    dtype, tensor = _signed_type(node), stored_tensor(codes)
    assert dtype and tensor
    signed = derived(op, tensor, dtype, tensor.shape.numpy(), _centring(node, by_sign=dtype == _INT8))
    if dtype == _INT8 and stored_tensor(scale) and not (steps := _stored(scale).astype(np.float32)).min() > 0:
        scale = op.const(np.where(steps == 0, 1, np.abs(steps)), scale.dtype)
    return _like(op, node, signed, scale)


def _requantized_weight(op: Builder, node: ir.Node) -> ir.Value:
    codes, scale, _ = inputs(node, 3)
    centred = _centring(node, by_sign=True)(_stored(codes))
    steps = np.abs(_stored(scale).astype(np.float32))
    kept = () if steps.size == 1 else (attribute(node, "axis", 1) % centred.ndim,)
    largest = np.abs(centred).max(tuple(axis for axis in range(centred.ndim) if axis not in kept), keepdims=True)
    growth = np.maximum(largest / 127, 1)
    scale = op.const(np.where(steps == 0, 1, steps * growth.reshape(steps.shape)), scale.dtype)
    return _like(op, node, op.const(np.rint(centred / growth), _INT8), scale)


def _like(op: Builder, node: ir.Node, codes: ir.Value, scale: ir.Value) -> ir.Value:
    op.opset = node.version or op.opset
    is_blocked, known = attribute(node, "block_size"), stored_tensor(scale)
    zeros = op.const(np.zeros(known.shape.numpy()), codes.dtype) if known and not is_blocked else None
    return op.like(node, [codes, scale, zeros])[0]

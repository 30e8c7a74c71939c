"""Passes for block-quantized weights: MatMulNBits, GatherBlockQuantized and MatMulBnb4."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxfix.graph import (
    Builder,
    attribute,
    dims,
    inputs,
    need_constant,
    need_dim,
    need_dtype,
    need_rank,
    op_name,
    options,
)
from onnxfix.graph.values import Array
from onnxfix.legality.conditions.quantized import implies_zero_points, loses_zero_points
from onnxfix.legality.kinds import PARTIAL_SUMS
from onnxfix.passes.quantized.quantize_linear import dequantized
from onnxfix.passes.quantized.scaling import FLOAT, derived, in_whole_bytes, need_stored, reshaped, unpacked
from onnxfix.rewrite import Unsupported, rewrites

_UINT4, _UINT8 = ir.DataType.UINT4, ir.DataType.UINT8
_INT8_ACCURACY_LEVEL = 4  # the accuracy_level at which MatMulNBits computes in int8
_FP4_MAGNITUDES = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
_NORMAL_FLOAT4 = [
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
]
_CODEBOOKS = np.array([[*_FP4_MAGNITUDES, *-_FP4_MAGNITUDES], _NORMAL_FLOAT4], np.float32)  # by quant_type


@rewrites("com.microsoft::MatMulNBits", opset=13, only_for=PARTIAL_SUMS)
def widen_blocked_matmul(op: Builder, node: ir.Node) -> ir.Value:
    """Run MatMulNBits in float32, between Casts. The weights stay packed.

    WebGPU adds the products in the input's type, and in float16 a language model's large activations overflow.
    """
    wide = [op.cast(x, FLOAT) if x and x.dtype == ir.DataType.FLOAT16 else x for x in node.inputs]
    return op.cast(op.like(node, wide)[0], need_dtype(node.inputs[0]))


@rewrites("com.microsoft::MatMulNBits", opset=21)
def sort_into_blocks(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Sort the weights into the blocks that `g_idx` names, and gather the input's features in the same order.

    GPTQ with activation ordering writes the `g_idx` input. Old releases lack that input, and later ones accept it only
    for 4 bits. The weights stay packed.
    """
    x, packed, scales, zero_points, groups, bias = inputs(node, 6)
    given = options(node, K=0, N=0, bits=4, block_size=0, accuracy_level=0, weight_prepacked=0)
    if groups is None or given.weight_prepacked or given.bits not in (2, 4, 8):
        return
    block_of_feature = need_constant(groups, "g_idx").ravel()[: given.K]
    order = np.argsort(block_of_feature, kind="stable")
    if not np.array_equal(block_of_feature[order], np.arange(given.K) // given.block_size):
        raise Unsupported("its g_idx makes blocks of unequal sizes")
    if (order != np.arange(given.K)).any():
        if loses_zero_points(node):
            raise Unsupported("with its g_idx, CUDA reads its zero points and the CPU does not, so it has two meanings")
        tensor = need_stored(packed, "weight")
        reorder = partial(_reordered, rows=given.N, order=order, bits=given.bits)
        x, packed = op.Gather(x, order, axis=-1), derived(op, tensor, _UINT8, tensor.shape.numpy(), reorder)
    # With g_idx, the kernel never quantizes its input.
    yield op.like(node, [x, packed, scales, zero_points, None, bias], accuracy_level=None)[0]


def _reordered(packed: Array, rows: int, order: Array, bits: int) -> Array:
    codes = unpacked(packed.reshape(rows, -1), bits)
    codes[:, : len(order)] = codes[:, order]
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return np.asarray(np.bitwise_or.reduce(codes.reshape(rows, -1, len(shifts)) << shifts, axis=-1))


@rewrites("com.microsoft::MatMulNBits", opset=21)
def unfuse_blocked_matmul(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Add the bias in a node of its own, or write it as a blocked DequantizeLinear and MatMul.

    4-bit weights stay 4 bits wide from opset 21, and take 8 bits below it. With `accuracy_level=4` the CPU also
    quantizes the input, so dropping that needs `--allow-lossy`.
    """
    x, packed, scales, zero_points, groups, bias = inputs(node, 6)
    given = options(node, K=0, N=0, bits=4, block_size=0, accuracy_level=0, weight_prepacked=0)
    if bias is not None:
        yield op.Add(op.like(node, node.inputs[:5])[0], bias)
    if given.weight_prepacked:
        raise Unsupported("its weights are packed for one kind of GPU")
    in_order = np.arange(given.K) // given.block_size
    if groups is not None and not np.array_equal(need_constant(groups, "g_idx")[: given.K], in_order):
        return  # sort-into-blocks comes first
    if given.accuracy_level == _INT8_ACCURACY_LEVEL:
        op.lossy("it no longer quantizes the input to int8, as accuracy_level=4 lets the CPU do")

    blocks = -(-given.K // given.block_size)
    has_float_zeros = zero_points is not None and need_dtype(zero_points) != _UINT8
    dtype = _UINT4 if given.bits <= 4 else _UINT8
    codes = _unpacked_codes(op, packed, given.bits, dtype, (given.N, blocks * given.block_size), given.K, "weight")
    scales = reshaped(op, scales, [given.N, blocks])
    if has_float_zeros:
        zeros = reshaped(op, zero_points, [given.N, blocks])
        weight = op.cast(dequantized(op, codes, scales, zeros, 1, given.block_size), need_dtype(x))
    else:
        zeros = _zero_points(op, zero_points, given.bits, dtype, (given.N, blocks))
        weight = op.DequantizeLinear(codes, scales, zeros, axis=1, block_size=given.block_size)
    y = op.MatMul(x, op.Transpose(weight, perm=[1, 0]))
    yield y if bias is None else op.Add(y, bias)


def _stored_through_reshape(value: ir.Value, role: str) -> ir.TensorProtocol:
    """The stored tensor of a value, looking through Reshape nodes.

    An embedding that shares the last layer's weight reads it through a Reshape.
    """
    producer, shape = value.producer(), dims(value)
    if producer is None or op_name(producer) != "Reshape" or producer.inputs[0] is None or shape is None:
        return need_stored(value, role)
    source, sizes = (
        _stored_through_reshape(producer.inputs[0], role),
        [need_dim(value, axis, role) for axis in range(len(shape))],
    )
    return ir.LazyTensor(lambda: ir.Tensor(source.numpy().reshape(sizes)), source.dtype, ir.Shape(sizes))


def _unpacked_codes(
    op: Builder, packed: ir.Value, bits: int, dtype: ir.DataType, shape: Sequence[int], kept: int, role: str
) -> ir.Value:
    """Unpack a tensor of `shape` whose rows each begin on a byte, and keep the first `kept` elements of each row."""
    if bits not in (2, 4, 8):
        raise Unsupported(f"onnxfix does not know how {bits}-bit weights are packed")
    tensor, (*rows, length) = _stored_through_reshape(packed, role), shape
    if tensor.size != math.prod(rows) * -(-length * bits // 8):
        raise Unsupported(f"the size of its {role} does not match its attributes")
    return derived(op, tensor, dtype, (*rows, kept), lambda array: unpacked(array.reshape(*rows, -1), bits)[..., :kept])


def _zero_points(op: Builder, packed: ir.Value | None, bits: int, dtype: ir.DataType, shape: Sequence[int]) -> ir.Value:
    if packed is not None:
        return _unpacked_codes(op, packed, bits, dtype, shape, shape[-1], "zero point")
    return derived(op, ir.Tensor(np.array(2 ** (bits - 1))), dtype, shape, lambda middle: np.full(shape, middle))


@rewrites("com.microsoft::GatherBlockQuantized", opset=13)
def state_zero_points(op: Builder, node: ir.Node) -> Iterator[ir.Value]:
    """Give GatherBlockQuantized the zero points that it implies.

    When the zero points are omitted, CUDA's kernel uses 0 and the CPU's kernel uses the middle of the range. The table
    stays packed, and stays shared with the last layer.
    """
    if implies_zero_points(node):
        data, indices, scales, _ = inputs(node, 4)
        bits = attribute(node, "bits", 4)
        *rows, blocks = (need_dim(scales, axis, "scale") for axis in range(need_rank(scales, "scale")))
        middles = ir.Tensor(np.array(sum(1 << (end - 1) for end in range(bits, 9, bits))))
        shape = (*rows, -(-blocks * bits // 8))
        yield op.like(node, [data, indices, scales, derived(op, middles, _UINT8, shape, partial(np.full, shape))])[0]


@rewrites("com.microsoft::GatherBlockQuantized", opset=13)
def unfuse_blocked_gather(op: Builder, node: ir.Node) -> ir.Value:
    """Gather the codes, scales and zero points, then dequantize what was gathered.

    The table takes 8 bits an element, since Gather reads no narrower type.
    """
    data, indices, scales, zero_points = inputs(node, 4)
    given = options(node, bits=4, block_size=128, gather_axis=0, quantize_axis=1)
    axes = need_rank(data, "table")
    gather_axis, quantize_axis = given.gather_axis % axes, given.quantize_axis % axes
    if not need_dtype(data, "table").is_integer():
        raise Unsupported("its table holds floats")
    if gather_axis == quantize_axis:
        raise Unsupported("it gathers along the axis of its blocks")
    if data.dtype == _UINT8:
        if quantize_axis != axes - 1:
            raise Unsupported("its blocks do not lie along the packed axis")
        *rows, width = _stored_through_reshape(data, "table").shape.numpy()
        length = width * 8 // given.bits
        data = _unpacked_codes(op, data, given.bits, _UINT8, (*rows, length), length, "table")
        zero_points = _zero_points(
            op, zero_points, given.bits, _UINT8, _stored_through_reshape(scales, "scale").shape.numpy()
        )
    codes, steps, zeros = (
        table and op.Gather(in_whole_bytes(op, table), indices, axis=gather_axis)
        for table in (data, scales, zero_points)
    )
    axis = quantize_axis if quantize_axis < gather_axis else quantize_axis - axes
    return op.cast(dequantized(op, codes, steps, zeros, axis, given.block_size), need_dtype(scales, "scale"))


@rewrites("com.microsoft::MatMulBnb4", opset=13)
def unfuse_codebook_matmul(op: Builder, node: ir.Node) -> ir.Value:
    """Look the FP4 or NF4 weights up in their codebook, then use MatMul.

    The file keeps its 4-bit weights; ONNX Runtime expands them when it loads the model.
    """
    x, packed, scales = inputs(node, 3)
    given = options(node, K=0, N=0, block_size=0, quant_type=0, training_mode=0, transB=1)
    if not given.transB or given.quant_type not in (0, 1):
        raise Unsupported("onnxfix knows only FP4 and NF4 weights with transB=1")
    if given.K * given.N % given.block_size:
        raise Unsupported("its last block is incomplete")
    pairs = _CODEBOOKS[given.quant_type][np.stack(np.divmod(np.arange(256), 16), axis=1)]  # high nibble first
    levels = op.Reshape(op.Gather(pairs, op.Cast(packed, to=ir.DataType.INT32)), [-1, given.block_size])
    weight = op.Reshape(op.Mul(levels, op.Reshape(op.cast(scales, FLOAT), [-1, 1])), [given.N, given.K])
    return op.MatMul(x, op.Transpose(op.cast(weight, need_dtype(x)), perm=[1, 0]))

"""Unfuses matrix products that include transposes, a scale or an activation: FusedMatMul, FusedGemm and the like."""

import onnx_ir as ir

from onnxfix.graph import Builder, attribute, inputs, need_dtype, need_rank, options
from onnxfix.passes.unfuse.experimental_operators import scaled_activation
from onnxfix.rewrite import Unsupported, rewrites

_ACTIVATION = dict.fromkeys(["activation", "activation_alpha", "activation_beta", "activation_gamma"])
_STANDARD_ACTIVATIONS = frozenset(
    "Celu Elu HardSigmoid LeakyRelu Relu Selu Sigmoid Softplus Softsign Tanh ThresholdedRelu".split()
)


@rewrites(
    "com.microsoft::FusedMatMul", "com.microsoft::TransposeMatMul", "com.microsoft::FusedMatMulActivation", opset=13
)
def unfuse_matmul(op: Builder, node: ir.Node) -> ir.Value:
    """Write it as Transpose, MatMul and Mul.

    In float16 a scale below 1 is applied before the product, which could overflow without it.
    """
    a, b = inputs(node, 2)
    given = options(node, alpha=1.0, transA=0, transB=0, transBatchA=0, transBatchB=0, **_ACTIVATION)
    a = _transposed(op, a, "first input", matrix=given.transA, batch=given.transBatchA)
    b = _transposed(op, b, "second input", matrix=given.transB, batch=given.transBatchB)
    return _activated(op, scaled_product(op, a, b, given.alpha), node)


@rewrites("com.microsoft::FusedGemm", opset=13)
def unfuse_gemm(op: Builder, node: ir.Node) -> ir.Value:
    """Write it as Gemm, then the activation. Only the CPU provider has FusedGemm, and it fuses the two again.

    It fires on a model that a CPU session has saved: on CUDA the layer would run on the CPU, between two copies.
    """
    given = options(node, alpha=None, beta=None, transA=None, transB=None, **_ACTIVATION)
    y = op.Gemm(*inputs(node, 3), alpha=given.alpha, beta=given.beta, transA=given.transA, transB=given.transB)
    return _activated(op, y, node)


def scaled_product(op: Builder, a: ir.Value, b: ir.Value, scale: float) -> ir.Value:
    if scale == 1:
        return op.MatMul(a, b)
    if abs(scale) < 1 and need_dtype(a) == ir.DataType.FLOAT16:
        return op.MatMul(op.Mul(a, scale), b)
    return op.Mul(op.MatMul(a, b), scale)


def _transposed(op: Builder, x: ir.Value, role: str, *, matrix: int, batch: int) -> ir.Value:
    """`batch` moves the first axis behind the batch axes; `matrix` then swaps the last two. Vectors stay."""
    if not (matrix or batch) or (rank := need_rank(x, role)) < 2:
        return x
    *leading, rows, columns = [*range(1, rank - 1), 0, rank - 1] if batch else range(rank)
    return op.Transpose(x, perm=[*leading, columns, rows] if matrix else [*leading, rows, columns])


def _activated(op: Builder, x: ir.Value, node: ir.Node) -> ir.Value:
    name = attribute(node, "activation")
    if not name:
        return x
    parameters = {key: attribute(node, f"activation_{key}") for key in ("alpha", "beta", "gamma")}
    if name in ("ScaledTanh", "ParametricSoftplus"):
        return scaled_activation(op, name, x, parameters["alpha"], parameters["beta"])
    if name not in _STANDARD_ACTIVATIONS:
        raise Unsupported(f"its activation {name!r} is unknown")
    return op.emit(name, [x], parameters)[0]

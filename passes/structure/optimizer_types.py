"""Fusions that the optimizer applies to a type that the fused kernel lacks. Every range was measured."""

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from onnxfix.graph import all_nodes, consumers, label, op_name
from onnxfix.passes.structure.chains import shield, sole_reader
from onnxfix.rewrite import Context, Defect, Stage, repairs
from onnxfix.targets import Problem, runtimes

_AFTER_GEMM = frozenset("Elu HardSigmoid LeakyRelu Relu Selu Sigmoid Softplus Softsign Tanh ThresholdedRelu".split())
_QUANTIZED_EXTREME = Problem(
    "optimizer-bug",
    "the optimizer moves a reduction onto 8-bit integers, which it does not take before opset 12",
    runtimes=runtimes("cpu", first="1.20"),
    error="of input parameter of operator (ReduceMax) is invalid",
)


@repairs(Stage.PATTERNS, order=1)
def shield_from_fusion(context: Context) -> Iterator[Defect]:
    """Put a copy in front of the node, so that the optimizer does not fuse it into a kernel that lacks its type.

    In float64, the CPU provider fuses `x * Sigmoid(x)` (through 1.30), Transpose and MatMul (through 1.25), and Gemm
    and an activation (through 1.17). From 1.20 on, it drops the quantizers around ReduceMax and ReduceMin at any opset.
    """
    for node in list(all_nodes(context.model.graph)):
        for position, value in enumerate(node.inputs[:2]) if node.outputs and not node.domain else ():
            if value is not None and (problem := _fusion_problem(node, value)):
                yield Defect(problem, label(node), partial(shield, context.editor, node, position))


def _fusion_problem(node: ir.Node, operand: ir.Value) -> Problem | None:
    producer = operand.producer()
    before = op_name(producer) if producer else None
    if before == "DequantizeLinear" and node.op_type in ("ReduceMax", "ReduceMin") and (node.version or 1) < 12:
        reader = sole_reader(node)
        return _QUANTIZED_EXTREME if reader and reader.op_type == "QuantizeLinear" else None
    if not isinstance(operand.type, ir.TensorType) or operand.dtype != ir.DataType.DOUBLE:
        return None
    if node.op_type == "Sigmoid" and _gates_its_input(node, operand):
        return _without_float64("QuickGelu", last="1.30")
    if node.op_type == "MatMul" and before == "Transpose":
        return _without_float64("FusedMatMul", last="1.25")
    if node.op_type in _AFTER_GEMM and before == "Gemm" and consumers(operand) == [node]:
        return _without_float64("FusedGemm", last="1.17")
    return None


def _gates_its_input(sigmoid: ir.Node, operand: ir.Value) -> bool:
    """`x * Sigmoid(x)` or `x * Sigmoid(alpha * x)`."""
    product, scaling = sole_reader(sigmoid), operand.producer()
    sources = {operand, *(scaling.inputs if scaling and scaling.op_type == "Mul" else ())}
    return product is not None and product.op_type == "Mul" and not sources.isdisjoint(product.inputs)


def _without_float64(fused: str, last: str) -> Problem:
    message = f"the optimizer fuses float64 nodes into {fused}, which takes only float32"
    return Problem("optimizer-bug", message, runtimes=runtimes("cpu", last=last), error="Failed to find kernel for")

"""Finds the bias of a layer between DequantizeLinear and QuantizeLinear, which the optimizer quantizes to int32."""

import itertools

import onnx_ir as ir

from onnxfix.graph import dims, op_name, rank, stored_tensor

# The optimizer moves quantizers across these operators, or removes the operators.
_TRANSPARENT = frozenset(
    "Identity MaxPool MemcpyFromHost MemcpyToHost Reshape Slice Squeeze Transpose Unsqueeze".split()
)
_MAKES_A_BIAS = _TRANSPARENT | {"Cast", "DequantizeLinear", "Mul", "Sub"}


def _producer(node: ir.Node) -> ir.Node | None:
    return node.inputs[0].producer() if node.inputs and node.inputs[0] else None


def _reads_dequantized(node: ir.Node) -> bool:
    source = _producer(node)
    while source is not None and op_name(source) in _TRANSPARENT:
        source = _producer(source)
    if source is None or source.op_type != "DequantizeLinear":
        return False
    return all(size == 1 for scale in source.inputs[1:2] for size in dims(scale) or ())


def feeds_quantizer(node: ir.Node) -> bool:
    pending = [node]
    while pending:
        current = pending.pop()
        readers = [reader for value in current.outputs[:1] for reader in value.consumers()]
        ends_a_draft = current.graph is None and not readers  # a pass proposes it, and its readers are unknown
        if ends_a_draft or any(reader.op_type == "QuantizeLinear" for reader in readers):
            return True
        pending += [reader for reader in readers if op_name(reader) in _TRANSPARENT | {"Relu", "Clip"}]
    return False


def is_between_quantizers(node: ir.Node) -> bool:
    return _reads_dequantized(node) and feeds_quantizer(node)


def _is_fixed(value: ir.Value | None) -> bool:
    if value is None or stored_tensor(value) is not None:
        return True
    source = value.producer()
    return source is not None and op_name(source) in _MAKES_A_BIAS and all(map(_is_fixed, source.inputs))


def _becomes_gemm(product: ir.Node | None) -> bool:
    """Whether this is a MatMul that the optimizer fuses with the Add after it."""
    if product is None or op_name(product) != "MatMul" or len(product.inputs) < 2 or rank(product.inputs[1]) != 2:
        return False
    shape = dims(product.inputs[0]) or ()
    return len(shape) == 2 or (len(shape) > 2 and all(isinstance(size, int) for size in shape))


def bias_to_quantize(node: ir.Node) -> ir.Value | None:
    """The layer's bias, if the optimizer may quantize it. An int32 bias counts: as a float, it is quantized again."""
    layer, bias = node, node.inputs[2] if len(node.inputs) > 2 else None
    if node.op_type == "Add":
        for product, other in itertools.permutations(node.inputs[:2]):
            if product and (source := product.producer()) and _becomes_gemm(source):
                layer, bias = source, other
    return bias if rank(bias) == 1 and _reads_dequantized(layer) and _is_fixed(bias) else None

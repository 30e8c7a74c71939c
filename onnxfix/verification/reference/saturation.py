"""Keeps x86 processors from spoiling the reference of a quantized model.

Without VNNI, ONNX Runtime multiplies uint8 by int8 with an instruction that saturates at 16 bits, so the original's
own outputs would be wrong. The same weights as uint8, with their zero point moved along, never saturate.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxfix.graph import all_nodes, stored_tensor

# The positions of each weight and its zero point.
_WEIGHTS = {
    **dict.fromkeys(["MatMulInteger", "ConvInteger", "DynamicQuantizeMatMul"], ((1, 3),)),
    **dict.fromkeys(["QLinearMatMul", "QLinearConv", "QGemm"], ((3, 5),)),
    "MatMulIntegerToFloat": ((1, 5),),
    "QAttention": ((1, 7),),
    "DynamicQuantizeLSTM": ((1, 9), (2, 11)),
}


def threatens(graph: ir.Graph) -> bool:
    return any(_signed_weights(graph))


def avoid(graph: ir.Graph) -> None:
    """Edits a scratch copy."""
    for node, positions in list(_signed_weights(graph)):
        node.resize_inputs(max(len(node.inputs), positions[1] + 1))
        for position in positions:
            given = node.inputs[position]
            signed = stored_tensor(given) or ir.Tensor(np.zeros((), np.int8))
            name = f"{given.name if given else 'zero point'} as uint8"
            if name not in graph.initializers:
                shape = ir.Shape(signed.shape.numpy())
                tensor = ir.LazyTensor(partial(_shifted, signed), ir.DataType.UINT8, shape, name=name)
                graph.register_initializer(ir.Value(name=name, const_value=tensor))
            node.replace_input_with(position, graph.initializers[name])


def _signed_weights(graph: ir.Graph) -> Iterator[tuple[ir.Node, tuple[int, int]]]:
    for node in all_nodes(graph):
        for positions in _WEIGHTS.get(node.op_type, ()):
            activation, *given = (node.inputs[p] if p < len(node.inputs) else None for p in (0, *positions))
            is_mixed = activation and given[0] and activation.dtype != ir.DataType.INT8 == given[0].dtype
            if is_mixed and all(value is None or (value.graph is graph and stored_tensor(value)) for value in given):
                yield node, positions


def _shifted(signed: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.Tensor(np.asarray(signed.numpy().view(np.uint8) ^ 0x80, np.uint8))

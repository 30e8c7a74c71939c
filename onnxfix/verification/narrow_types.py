"""bfloat16, 8-bit floats and 4-bit integers cross the model's interface as float32, which holds them all."""

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Editor
from onnxfix.graph.inference import Declaration, declare, declared

_FLOAT = ir.TensorType(ir.DataType.FLOAT)


def is_numpy_type(dtype: ir.DataType) -> bool:
    """Whether ONNX Runtime exchanges this type as a NumPy array."""
    return dtype != ir.DataType.UNDEFINED and dtype.numpy().isbuiltin == 1 and dtype.numpy().kind != "c"


def is_narrow(kind: ir.TypeProtocol | None) -> bool:
    if not isinstance(kind, ir.TensorType):
        return False
    return (kind.dtype.is_floating_point() or kind.dtype.is_integer()) and not is_numpy_type(kind.dtype)


def at_inputs(graph: ir.Graph) -> bool:
    return any(is_narrow(value.type) and not value.is_initializer() for value in graph.inputs)


def at_interface(graph: ir.Graph) -> bool:
    return at_inputs(graph) or any(is_narrow(value.type) and not value.is_initializer() for value in graph.outputs)


def widen_interface(model: ir.Model) -> None:
    """Edits a scratch copy. Older releases cast no 4-bit integers, so those are quantized with a scale of 1."""
    graph, editor = model.graph, Editor(model)
    for position, value in enumerate(graph.inputs):
        if is_narrow(value.type) and value.dtype and not value.is_initializer():
            wide, op = ir.Value(name=value.name, type=_FLOAT, shape=value.shape), Builder(editor.opset)
            if value.dtype.is_integer():
                narrow = op.QuantizeLinear(wide, np.float32(1), op.const(0, value.dtype))
            else:
                narrow = op.Cast(wide, to=value.dtype)
            declare(wide, (declared(value) or Declaration(None, value.shape))._replace(type=_FLOAT))
            graph.inputs[position] = wide
            editor.insert(op.take(), before=graph[0])
            value.replace_all_uses_with(narrow, replace_graph_outputs=True)
    for position, value in enumerate(graph.outputs):
        if is_narrow(value.type) and value.dtype:
            op = Builder(editor.opset)
            is_integer = value.dtype.is_integer()
            wide = op.DequantizeLinear(value, np.float32(1)) if is_integer else op.Cast(value, to=ir.DataType.FLOAT)
            editor.insert(nodes := op.take(), before=graph[-1])
            graph.extend(nodes)  # moves them to the end
            graph.outputs[position] = wide

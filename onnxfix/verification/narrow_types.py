"""bfloat16, 8-bit floats and 4-bit integers cross the model's interface as float32, which holds them all."""

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Editor, all_nodes
from onnxfix.graph.inference import Declaration, declare, declared, restore_declarations
from onnxfix.graph.nodes import all_values

_FLOAT = ir.TensorType(ir.DataType.FLOAT)
_TYPE_ATTRIBUTES = ("dtype", "output_dtype", "precision", "softmax_precision", "stash_type", "to")


def is_numpy_type(dtype: ir.DataType) -> bool:
    """Whether ONNX Runtime exchanges this type as a NumPy array."""
    return dtype != ir.DataType.UNDEFINED and dtype.numpy().isbuiltin == 1 and dtype.numpy().kind != "c"


def is_narrow(kind: ir.TypeProtocol | None) -> bool:
    if not isinstance(kind, ir.TensorType):
        return False
    return (kind.dtype.is_floating_point() or kind.dtype.is_integer()) and not is_numpy_type(kind.dtype)


def at_interface(graph: ir.Graph) -> bool:
    return any(is_narrow(value.type) and not value.is_initializer() for value in (*graph.inputs, *graph.outputs))


def without_bfloat16(model: ir.Model) -> ir.Model | None:
    """Edits a typed scratch copy to compute in float32 instead. None if it has no bfloat16."""
    narrow, values = ir.DataType.BFLOAT16, list(all_values(model.graph))
    if not any(value.dtype == narrow for value in values):
        return None

    def widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        shape = ir.Shape(tensor.shape.numpy())
        return ir.LazyTensor(lambda: ir.Tensor(tensor.numpy().astype(np.float32)), _FLOAT.dtype, shape)

    for value in values:
        if value.dtype == narrow:
            value.type, value.const_value = _FLOAT, value.const_value and widened(value.const_value)
        is_interface = value.is_graph_input() or value.is_graph_output()
        declare(value, Declaration(value.type, value.shape) if is_interface else None)
    for node in all_nodes(model.graph):
        for name, found in list(node.attributes.items()):
            if found.type == ir.AttributeType.TENSOR and found.value.dtype == narrow:
                node.attributes[name] = ir.AttrTensor(name, widened(found.value))
            elif name in _TYPE_ATTRIBUTES and found.value == narrow:
                node.attributes[name] = ir.AttrInt64(name, _FLOAT.dtype)
    restore_declarations(model.graph)
    return model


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

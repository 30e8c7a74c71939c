"""BitCast."""

import onnx_ir as ir

from onnxfix.graph import Builder, attribute, constant, inputs, need_dtype
from onnxfix.rewrite import Unsupported, rewrites


@rewrites("BitCast", opset=26)
def bitcast_by_cast(op: Builder, node: ir.Node) -> ir.Value:
    """Write a BitCast between integer types as a Cast, which keeps the bits; reinterpret a constant in advance.

    Only the CPU provider of recent releases has BitCast. Between a float and an integer that are known only at run
    time, there is no repair.
    """
    (x,) = inputs(node, 1)
    source, result = need_dtype(x), ir.DataType(attribute(node, "to"))
    if source.bitwidth != result.bitwidth:
        raise Unsupported("its two types differ in width")
    if source == result or (result.is_integer() and (source.is_integer() or source == ir.DataType.BOOL)):
        return op.cast(x, result)
    if source.bitwidth >= 8 and (known := constant(x)) is not None:
        return op.const(known.view(result.numpy()))
    raise Unsupported("no older operator reads or writes the bits of a float")

"""GridSample."""

import onnx_ir as ir

from onnxfix.graph import Builder, attributes, inputs, need_dtype, rank
from onnxfix.rewrite import Unsupported, rewrites


@rewrites("GridSample", opset=16)
def contrib_grid_sample(op: Builder, node: ir.Node) -> ir.Value:
    """Use ONNX Runtime's own GridSample, which equals opset 16's and is on CUDA in every release."""
    x, grid = inputs(node, 2)
    if rank(x) not in (None, 4):
        raise Unsupported("ONNX Runtime's own GridSample takes only 4-D input")
    if ir.DataType.DOUBLE in (need_dtype(x), need_dtype(grid, "grid")):
        op.lossy("it samples in float32 instead of float64")
    elif not need_dtype(x).is_floating_point():
        raise Unsupported("ONNX Runtime's own GridSample takes only floats")
    operands = [op.cast(value, ir.DataType.FLOAT) for value in (x, grid)]
    return op.cast(op.emit("com.microsoft::GridSample", operands, attributes(node))[0], need_dtype(x))

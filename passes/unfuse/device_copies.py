"""Removes the MemcpyToHost and MemcpyFromHost nodes that a GPU session saved in the model."""

import onnx_ir as ir

from onnxfix.graph import Builder, inputs
from onnxfix.rewrite import rewrites


@rewrites("MemcpyToHost", "MemcpyFromHost")
def strip_device_copies(op: Builder, node: ir.Node) -> ir.Value:
    """Remove the saved copy; ONNX Runtime adds the copies that it needs when it loads the model.

    A session saves its copies along with `optimized_model_filepath`. They fail on the CPU through 1.20, and in every
    release force the nodes between them onto the CPU.
    """
    source: ir.Value = inputs(node, 1)[0]
    return source

"""Shapes of the quantized operators, and the element types that their schemas leave open."""

from collections.abc import Callable

import onnx_ir as ir

from onnxfix.graph.contrib.rules import for_ops, like_input

SHAPE_RULES = for_ops(like_input, "QuantizeLinear DequantizeLinear")
TYPE_RULES: dict[str, Callable[[ir.Node], list[ir.DataType | None]]] = {}

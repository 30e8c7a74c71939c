"""What TensorRT's quirks share."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from onnxfix.graph import rank, stored_tensor
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes.tensorrt import RUNTIME, table

TENSORRT = RUNTIME.releases()
EVERY_OP = " ".join(table.operators())


def refused(ops: str, message: str, when: Callable[[ir.Node], object], example: Example, **more: Any) -> Quirk:
    return Quirk(ops, f"TensorRT {message}", Effect.FAILS, TENSORRT, when, example=example, **more)


def misread(ops: str, message: str, when: Callable[[ir.Node], object], example: Example, **more: Any) -> Quirk:
    """It builds an engine, for another computation."""
    return Quirk(ops, f"TensorRT {message}", Effect.WRONG, TENSORRT, when, example=example, **more)


def weight(value: ir.Value | None) -> ir.TensorProtocol | None:
    """TensorRT takes an initializer as it is, even one that is listed as an input."""
    return None if value is None else stored_tensor(value) or value.const_value


def has_rank(*ranks: int) -> Callable[[ir.Node], bool]:
    return lambda node: rank(node.inputs[0]) in ranks

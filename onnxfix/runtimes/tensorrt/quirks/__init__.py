"""Quirks of TensorRT, and the helpers that they share. The `QUIRKS` of each module are collected automatically."""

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
IMAGE = "float[1, 2, 5, 5] x"


def refused(ops: str, message: str, when: Callable[[ir.Node], object], example: Example, **more: Any) -> Quirk:
    return Quirk(ops, f"TensorRT {message}", Effect.FAILS, TENSORRT, when, example=example, **more)


def miscomputed(ops: str, message: str, when: Callable[[ir.Node], object], example: Example, **more: Any) -> Quirk:
    """A node that TensorRT builds an engine for, but that computes something else."""
    return Quirk(ops, f"TensorRT {message}", Effect.WRONG, TENSORRT, when, example=example, **more)


def stored_weight(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The value's stored tensor. TensorRT treats an initializer as a constant even if it is listed as an input."""
    return None if value is None else stored_tensor(value) or value.const_value


def has_rank(*ranks: int) -> Callable[[ir.Node], bool]:
    return lambda node: rank(node.inputs[0]) in ranks


def has_further_outputs(node: ir.Node) -> bool:
    return any(value.name != "" for value in node.outputs[1:])

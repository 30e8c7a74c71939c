"""The element types and ranks that TensorRT does not take, whatever the operator."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxfix.graph import dims, op_name, rank, type_name
from onnxfix.graph.limits import Limit
from onnxfix.graph.meta_keys import MODEL_INPUT
from onnxfix.legality.example import Example
from onnxfix.legality.kinds import LACKING_TYPE
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Basis, Quirk
from onnxfix.runtimes.tensorrt import table
from onnxfix.runtimes.tensorrt.quirks import EVERY_OP, TENSORRT, miscomputed, refused, stored_weight

_MOST_AXES = 8
_QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")
_BUT_QUANTIZERS = " ".join(op for op in table.operators() if op not in _QUANTIZERS)


def _is_runtime_input(value: ir.Value | None) -> bool:
    return value is not None and MODEL_INPUT in value.meta and stored_weight(value) is None


def _interface(node: ir.Node) -> Iterator[ir.Value]:
    yield from (value for value in node.inputs if value is not None and _is_runtime_input(value))
    yield from (value for value in node.outputs if value.is_graph_output())


def _is_weight_of_unsupported_type(value: ir.Value | None) -> bool:
    """Whether it is a weight whose type no node but a quantizer can read."""
    return stored_weight(value) is not None and type_name(value) in ("int8", *table.LACKING)


def _is_computed_uint8(value: ir.Value | None) -> bool:
    return (
        value is not None and type_name(value) == "uint8" and value.producer() is not None and not stored_weight(value)
    )


def _has_internal_uint8(node: ir.Node) -> bool:
    writes = any(_is_computed_uint8(value) and not value.is_graph_output() for value in node.outputs)
    return op_name(node) != "Cast" and (writes or any(map(_is_computed_uint8, node.inputs)))


def _casts_to_lacking_type(node: ir.Node) -> bool:
    (result,) = node.outputs
    return not result.is_graph_output() and type_name(result) in ("uint8", *table.LACKING)


QUIRKS = [
    refused(
        "Cast",
        "has no int16, uint16, uint32 or uint64, and onnxfix keeps the types of inputs and outputs: export the model "
        "with int32 or int64 there",
        lambda node: any(type_name(value) in table.LACKING for value in _interface(node)),
        Example(13, "(int16[2] x) => (y) { y = Cast<to = 1>(x) }"),
        is_regional=True,
    ),
    refused(
        "Cast",
        "has no 16-bit or unsigned integers inside a network",
        _casts_to_lacking_type,
        Example(13, "(int32[2] x) => (y) { byte = Cast<to = 2>(x) y = Cast<to = 1>(byte) }"),
        kind=LACKING_TYPE,
        is_regional=True,
    ),
    refused(
        _BUT_QUANTIZERS,
        "reads int8 weights only through DequantizeLinear, and has no 16-bit or wide unsigned ones",
        lambda node: op_name(node) != "CastLike" and any(map(_is_weight_of_unsupported_type, node.inputs)),
        Example(13, "(int8[2] x) => (y) <int8[2] w> { y = Max(x, w) }"),
        kind=LACKING_TYPE,
        is_regional=True,
    ),
    refused(
        _BUT_QUANTIZERS,
        "has uint8 only for inputs and outputs",
        _has_internal_uint8,
        Example(13, "(uint8[2] x) => (y) { copy = Identity(x) y = Cast<to = 1>(copy) }"),
    ),
    refused(
        EVERY_OP,
        f"takes tensors of at most {_MOST_AXES} axes",
        lambda node: any((rank(value) or 0) > _MOST_AXES for value in (*node.inputs, *node.outputs)),
        Example(13, "(float[2] x) => (y) { y = Expand(x, shape) }", shape=[1] * 8 + [2]),
        limit=(Limit.AXES, _MOST_AXES),
    ),
    miscomputed(
        EVERY_OP,
        "takes an input that has no shape for a scalar; give it one with --freeze-shape",
        lambda node: any(_is_runtime_input(value) and dims(value) is None for value in node.inputs),
        Example(13, "(float[] x) => (y) { y = Abs(x) }", x=np.ones(2)),
        is_regional=True,
    ),
    Quirk(
        EVERY_OP,
        "TensorRT has no float64, and builds the engine in float32, its inputs and outputs included",
        Effect.HINT,
        TENSORRT,
        lambda node: any(type_name(value) == "double" for value in (*node.inputs, *node.outputs)),
        example=Example(13, "(double[2] x) => (y) { y = Abs(x) }"),
        basis=Basis.SOURCE,
        is_regional=True,
    ),
]

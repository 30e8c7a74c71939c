"""How far two correct computations may differ. That depends only on the original and on `--allow-lossy`."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix.graph import all_nodes, attribute
from onnxfix.graph.chains import producers, reachable
from onnxfix.graph.nodes import replaced
from onnxfix.runtimes import mats
from onnxfix.verification.compare.arrays import Profile, difference, leaves

# As a share of an output's scale, by the narrowest type that a model computes in.
FLOAT64, FLOAT32, FLOAT16, COARSE = 1e-10, 1e-5, 4e-3, 3e-2
_FOURIER = 1e-4  # in float32. The reference loses a digit unless the length is a power of two.
CHAOTIC = 0.02  # an output that rounding moves by more than this cannot show that a model is right
_OTHER_KERNELS = 20  # fused, older and GPU kernels round differently from the reference's
_MOST_SHARE = 0.1  # even for quantized activations
_NEAR_TIES = 0.25  # the share of a quantizer's codes that may differ by one; truncating would change half
_LEAST_PROBABILITY = 0.03  # kernels for Sigmoid are off by about 1e-7, however small the result
_FROM_FILE = 50  # for outputs from a file, whose own noise cannot be measured

_BY_TYPE = {ir.DataType.DOUBLE: FLOAT64, ir.DataType.FLOAT: FLOAT32, ir.DataType.FLOAT16: FLOAT16}
_QUANTIZING = ("QuantizeLinear", "QLinear", "DynamicQuantize", "QGemm", "QAttention")
_QUANTIZES_ITS_INPUT = 4  # MatMulNBits's accuracy_level
_MOVES_CODES = frozenset(
    "DepthToSpace Flatten Gather Identity MaxPool NhwcMaxPool Pad Reshape Resize Slice Split Squeeze Transpose "
    "Unsqueeze Concat".split()
)


@dataclass(frozen=True)
class Tolerance:
    share: float
    atol: float | None = None  # with either of these, the user's rule replaces the share
    rtol: float | None = None

    @property
    def is_users(self) -> bool:
        return self.atol is not None or self.rtol is not None

    @property
    def ceiling(self) -> float:
        return max(CHAOTIC, 5 * self.share)

    @property
    def rounding(self) -> float:
        """The share by which other kernels may move each tensor, so that an output stays within this tolerance."""
        return min(self.share / _OTHER_KERNELS, FLOAT16)

    def for_other_kernels(self) -> "Tolerance":
        return replace(self, share=min(_OTHER_KERNELS * self.share, self.ceiling, _MOST_SHARE))

    def for_a_file(self) -> "Tolerance":
        return replace(self, share=max(self.share, min(self.share, FLOAT32) * _FROM_FILE))

    def accepts(self, got: Any, want: Any, leeway: float = 0, profile: Profile = ()) -> bool:
        if not self.is_users:
            return difference(got, want, leeway, profile).error <= self.share
        if math.isinf(difference(got, want).error):
            return False
        close = {"atol": self.atol or 0, "rtol": self.rtol or 0}
        floats = (
            (a, b) for a, b in zip(leaves(mats.like(got, want)), leaves(want), strict=True) if b.dtype.kind == "f"
        )
        return all(np.allclose(a, b, equal_nan=True, **close) for a, b in floats)


def precision(nodes: Iterable[ir.Node], *, is_optimized: bool = False) -> float:
    """The relative error by which two correct computations of these nodes may differ.

    An optimizer turns the operator behind a DequantizeLinear into one that quantizes its other input too.
    """
    shares = set()
    for node in all_nodes(nodes):
        if rounds_to_codes(node) or (is_optimized and node.op_type == "DequantizeLinear"):
            return COARSE
        if node.op_type in ("DFT", "STFT") and node.outputs and node.outputs[0].dtype == ir.DataType.FLOAT:
            shares.add(_FOURIER)
        for value in (*node.inputs, *node.outputs):
            is_computed = value is not None and (value.const_value is None or value.is_graph_input())
            if value and is_computed and isinstance(value.type, ir.TensorType) and value.type.dtype.is_floating_point():
                shares.add(_BY_TYPE.get(value.type.dtype, COARSE))
    return max(shares, default=FLOAT32)


def rounds_to_codes(node: ir.Node) -> bool:
    if node.op_type == "MatMulNBits":
        return bool(attribute(node, "accuracy_level") == _QUANTIZES_ITS_INPUT)
    return "Dequantize" not in node.op_type and any(word in node.op_type for word in _QUANTIZING)


def leeway_of(value: ir.Value | None, *, is_strict: bool = False) -> float:
    """What the operator that computes a value allows beyond the tolerance.

    For integers, it is the share that may differ by one: a quantizer's codes may, but a mask or a class not at all.
    For floats, it is the least scale that errors are measured against.

    With `is_strict`, a quantizer that stands between an input and an output of the model has none: no earlier node has
    rounded its data, and the user sees each code.
    """
    node = value.producer() if value else None
    while node and node.op_type in _MOVES_CODES and node.inputs and node.inputs[0]:
        node = node.inputs[0].producer()
    if node and node.op_type == "Sigmoid":
        return _LEAST_PROBABILITY
    if node is None or not rounds_to_codes(node) or (value and value.dtype and value.dtype.is_floating_point()):
        return 0
    if is_strict and value and replaced(value).is_graph_output() and node.inputs[0] and not node.inputs[0].producer():
        return 0
    return _NEAR_TIES if _rounds_precise_floats(node) else 1


def _rounds_precise_floats(node: ir.Node) -> bool:
    """Whether the node quantizes full-precision floats. After another quantizer, exact ties are common."""
    dtype = node.outputs[0].dtype
    if node.op_type != "QuantizeLinear" or dtype is None or dtype.bitwidth > 8:
        return False
    return all(precision([one], is_optimized=True) <= FLOAT32 for one in reachable(node, producers, lambda _: True))

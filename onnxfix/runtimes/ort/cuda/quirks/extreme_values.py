"""The CUDA provider's kernels that are wrong only for values such as NaN, infinities, huge integers or ties.

The documentation lists these quirks, and a check never reports them. Each was tried on an H100 in 1.17, 1.23 and 1.32.
A range ends before the first of these releases in which the fault was gone.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnxfix.graph import type_name
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Basis, Quirk
from onnxfix.runtimes.ort.releases import releases


def _wrong_only_with(
    ops: str, message: str, only_with: str, example: Example, *, types: str = "", **versions: str
) -> Quirk:
    on = releases("cuda", **versions)
    return Quirk(
        ops, message, Effect.WRONG, on, _has_input_type(types), example=example, basis=Basis.GPU, only_with=only_with
    )


def _has_input_type(types: str) -> Callable[[ir.Node], bool]:
    return lambda node: not types or type_name(node.inputs[0]) in types.split()


QUIRKS = [
    _wrong_only_with(
        "ArgMax",
        "CUDA's ArgMax returns an index beyond the axis",
        "a row of -inf",
        Example(13, "(float[2, 3] x) => (y) { y = ArgMax<axis = 1>(x) }", x=[-np.inf]),
        last="1.31",
    ),
    _wrong_only_with(
        "ReduceMax ReduceMin",
        "CUDA's extreme is the largest finite number in place of an infinity",
        "a row of infinities",
        Example(13, "(float[2, 3] x) => (y) { y = ReduceMax<axes = [1]>(x) }", x=[-np.inf]),
    ),
    _wrong_only_with(
        "ReduceMax ReduceMin",
        "CUDA finds the extreme of int64 in floating point",
        "integers beyond 2^53",
        Example(13, "(int64[2, 2] x) => (y) { y = ReduceMax<axes = [1]>(x) }", x=[2**53 + 1, 3]),
        types="int64",
    ),
    _wrong_only_with(
        "MaxPool",
        "CUDA's MaxPool gives the lowest finite number in place of -inf",
        "a window of -inf",
        Example(11, "(float[1, 1, 4, 4] x) => (y) { y = MaxPool<kernel_shape = [2, 2]>(x) }", x=[-np.inf]),
    ),
    _wrong_only_with(
        "TopK",
        "CUDA's TopK returns its own padding: the largest finite number, or an index beyond the axis",
        "infinities among the top k",
        Example(13, "(float[2, 1500] x) => (y, at) { y, at = TopK(x, k) }", x=[1] + [-np.inf] * 1499, k=[4]),
    ),
    _wrong_only_with(
        "TopK",
        "CUDA's TopK does not take the first of equal values on a long axis",
        "ties",
        Example(13, "(int64[70000] x) => (y, at) { y, at = TopK(x, k) }", x=[0], k=[3]),
    ),
    _wrong_only_with(
        "Relu",
        "CUDA's Relu gives 0 for NaN",
        "NaN",
        Example(13, "(float[4] x) => (y) { y = Relu(x) }", x=[np.nan, 1]),
        last="1.22",
    ),
    _wrong_only_with(
        "Sign",
        "CUDA's Sign gives 0 for NaN",
        "NaN",
        Example(13, "(float[4] x) => (y) { y = Sign(x) }", x=[np.nan, 1]),
    ),
    _wrong_only_with(
        "Clip",
        "CUDA's Clip gives min, not max",
        "min above max",
        Example(13, "(float[3] x) => (y) { y = Clip(x, low, high) }", x=[-2, 0, 6], low=2.0, high=1.0),
        last="1.22",
    ),
    _wrong_only_with(
        "QuantizeLinear",
        "CUDA's QuantizeLinear wraps around in place of saturating",
        "values beyond 2^31 steps",
        Example(13, "(float[2] x) => (y) { y = QuantizeLinear(x, step, zero) }", x=[3e9], step=1.0, zero=np.uint8(128)),
    ),
    _wrong_only_with(
        "CumSum",
        "CUDA's CumSum adds in float16, and stops growing",
        "sums beyond 2,048 times an element",
        Example(14, "(float16[4096] x) => (y) { y = CumSum(x, axis) }", x=[1], axis=0),
        types="float16",
    ),
    _wrong_only_with(
        "ReduceSumSquare",
        "CUDA's ReduceSumSquare squares in float16, and gives 0",
        "elements below 2e-4",
        Example(13, "(float16[2, 4000] x) => (y) { y = ReduceSumSquare<axes = [1]>(x) }", x=[1e-4]),
        types="float16",
    ),
    _wrong_only_with(
        "ReduceL1 ReduceMax ReduceMin ReduceProd ReduceSum",
        "CUDA reduces integers in float32",
        "integers beyond 2^24",
        Example(13, "(int32[2, 2] x) => (y) { y = ReduceMax<axes = [1]>(x) }", x=[2**24 + 1, 3]),
        types="int32 int64",
        last="1.31",
    ),
]

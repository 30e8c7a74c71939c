"""The CUDA provider's quirks in operators that get an empty tensor."""

import onnx_ir as ir

from onnxfix.graph import rank, unreliable_sizes, wants
from onnxfix.graph.chains import producers
from onnxfix.legality.conditions.empty import is_empty, maps_input_to_output, may_vanish
from onnxfix.legality.conditions.operands import fixed
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Basis, Quirk
from onnxfix.runtimes.ort.quirks.empty_tensors import IMAGES, fails_on_empty_input
from onnxfix.runtimes.ort.releases import releases

_EMPTY_LAUNCH_ERROR = "invalid configuration argument"


def _may_normalize_empty_input(node: ir.Node) -> bool:
    """Whether the input is selected by the data, or is a model input with a dynamic length.

    A BatchNormalization behind a Conv does not count, since the optimizer merges the two.
    """
    x = node.inputs[0]
    if x is None or any(source.op_type == "Conv" for source in producers(node)):
        return False
    if unreliable_sizes.SELECTED in x.meta:
        return any(may_vanish(x, axis) for axis in range(rank(x) or 0))
    return maps_input_to_output(node) and rank(x) == 3 and may_vanish(x, 2)


QUIRKS = [
    fails_on_empty_input(
        "EyeLike ReverseSequence Shrink Trilu",
        releases("cuda"),
        Example(13, f"{IMAGES} {{ y = Shrink(x) }}"),
        _EMPTY_LAUNCH_ERROR,
    ),
    fails_on_empty_input(
        "Max Min Sum",
        releases("cuda"),
        Example(13, f"{IMAGES} {{ y = Sum(x, x, x) }}"),
        _EMPTY_LAUNCH_ERROR,
        lambda node: len(node.inputs) > 2,
    ),
    fails_on_empty_input(
        "MaxPool",
        releases("cuda"),
        Example(13, "(float[0, 2, 4, 4] x) => (y, at) { y, at = MaxPool<kernel_shape = [2, 2]>(x) }"),
        also=lambda node: wants(node, 1),
    ),
    fails_on_empty_input(
        "BatchNormalization LRN",
        releases("cuda"),
        Example(13, f"{IMAGES} {{ y = LRN<size = 3>(x) }}"),
        "cudnnSetTensorNdDescriptor",
        basis=Basis.GPU,
    ),
    fails_on_empty_input(
        "Compress",
        releases("cuda"),
        Example(13, f"{IMAGES} {{ y = Compress<axis = 1>(x, keep) }}", keep=[False, True]),
        basis=Basis.GPU,
    ),
    Quirk(
        "Compress",
        "Compress takes no empty condition",
        Effect.FAILS,
        releases("cuda"),
        lambda node: is_empty(node.inputs[1]),
        example=Example(13, "(float[2, 3] x) => (y) <bool[0] keep> { y = Compress<axis = 1>(x, keep) }"),
    ),
    fails_on_empty_input(
        "InstanceNormalization",
        releases("cuda", last="1.28"),
        Example(13, f"{IMAGES} <float[2] p> {{ y = InstanceNormalization(x, p, p) }}"),
    ),
    Quirk(
        "Conv",
        "cuDNN takes no Conv without filters",
        Effect.FAILS,
        releases("cuda", last="1.19"),  # from 1.20 on, an empty result is returned before cuDNN is asked
        lambda node: is_empty(node.inputs[1]),
        "cudnnSetFilterNdDescriptor",
        example=Example(13, "(float[1, 2, 4, 4] x, float[0, 2, 1, 1] w) => (y) { y = Conv(x, w) }"),
        basis=Basis.GPU,
    ),
    Quirk(
        "MatMul",
        "cuBLAS refuses a MatMul whose inner axis is empty",
        Effect.FAILS,
        releases("cuda", last="1.19"),  # from 1.20 on, a kernel of its own fills in zeros
        lambda node: fixed(node, 0, -1) == 0,
        "CUBLAS_STATUS_INVALID_VALUE",
        example=Example(13, "(float[2, 0] x, float[0, 3] w) => (y) { y = MatMul(x, w) }"),
        basis=Basis.GPU,
    ),
    Quirk(
        "BatchNormalization",
        "cuDNN's BatchNormalization fails when the data leaves it no elements",
        Effect.FAILS,
        releases("cuda"),
        _may_normalize_empty_input,
        "cudnnSetTensorNdDescriptor",
        example=Example(
            13, "(float[1, 2, t] x) => (y) <float[2] p> { y = BatchNormalization(x, p, p, p, p) }", t=0, p=1
        ),
        basis=Basis.GPU,
    ),
]

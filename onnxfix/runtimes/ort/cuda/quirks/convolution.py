"""The CUDA provider's quirks in convolutions."""

import onnx_ir as ir

from onnxfix.graph import attribute, rank
from onnxfix.legality.conditions.operands import has_input
from onnxfix.legality.conditions.windows import skips_the_start
from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Basis, Quirk
from onnxfix.runtimes.ort.quirks.pooling import on_any_axis
from onnxfix.runtimes.ort.releases import releases


def _crops_unevenly(node: ir.Node) -> bool:
    pads = attribute(node, "pads", [])
    return pads[: len(pads) // 2] != pads[len(pads) // 2 :] or str(attribute(node, "auto_pad")).startswith("SAME")


QUIRKS = [
    Quirk(
        "com.microsoft::FusedConv",
        "FusedConv has no activation, which CUDA requires",
        Effect.FAILS,
        releases("cuda"),
        lambda node: attribute(node, "activation") is None,
        "No attribute with name:'activation'is defined",
        "saved-optimized",
        example=Example(13, "(float[1, 2, 4, 4] x) => (y) <float[2, 2, 3, 3] w> { y = com.microsoft.FusedConv(x, w) }"),
    ),
    Quirk(
        "com.microsoft::FusedConv",
        "CUDA's FusedConv takes no activation but Relu",
        Effect.FAILS,
        releases("cuda"),
        lambda node: attribute(node, "activation") not in (None, "Relu"),
        "unsupported conv activation mode",
        "saved-optimized",
        example=Example(
            13,
            "(float[1, 2, 4, 4] x) => (y) <float[2, 2, 3, 3] w>"
            ' { y = com.microsoft.FusedConv<activation = "Tanh">(x, w) }',
        ),
    ),
    Quirk(
        "com.microsoft::FusedConv",
        "CUDA's FusedConv crashes the process on a residual without a bias",
        Effect.FAILS,
        releases("cuda", last="1.30"),
        lambda node: has_input(node, 3) and not has_input(node, 2),
        kind="saved-optimized",
        example=Example(
            14,
            "(float[1, 2, 4, 4] x, float[1, 2, 4, 4] z) => (y) <float[2, 2, 1, 1] w>"
            ' { y = com.microsoft.FusedConv<activation = "Relu">(x, w, "", z) }',
        ),
    ),
    Quirk(
        "Conv",
        "cuDNN refuses the negative padding that SAME becomes with a stride beyond the kernel",
        Effect.FAILS,
        releases("cuda"),
        on_any_axis(skips_the_start),
        "cudnnSetConvolutionNdDescriptor",
        example=Example(
            13,
            """(float[1, 1, 8, 8] x) => (y) <float[1, 1, 1, 1] w> {
            y = Conv<auto_pad = "SAME_UPPER", strides = [4, 4]>(x, w) }""",
        ),
        basis=Basis.GPU,
    ),
    Quirk(
        "Conv ConvTranspose",
        "cuDNN convolves along at most three axes",
        Effect.FAILS,
        releases("cuda"),
        lambda node: (rank(node.inputs[1]) or 0) > 5,
        "Input X must be 3-, 4- or 5-dimensional",
        example=Example(13, "(float[1, 2, 3, 3, 3, 3] x) => (y) <float[2, 2, 2, 2, 2, 2] w> { y = Conv(x, w) }"),
        basis=Basis.GPU,
    ),
    Quirk(
        "ConvTranspose",
        "CUDA leaves a ConvTranspose with unequal or SAME padding to the CPU",
        Effect.STRANDED,
        releases("cuda"),
        _crops_unevenly,
        "to CPU because it requires asymmetric padding",
        example=Example(
            13, "(float[1, 1, 4, 4] x) => (y) <float[1, 1, 3, 3] w> { y = ConvTranspose<pads = [0, 0, 1, 1]>(x, w) }"
        ),
    ),
]

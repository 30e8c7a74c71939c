"""On x86 without VNNI, the CPU's kernels add two products of uint8 by int8 in 16 bits, where the sum saturates."""

from onnxfix.legality.conditions.saturation import INTEGER_KERNELS, LAYERS, saturating_operands
from onnxfix.legality.example import Example
from onnxfix.legality.kinds import SATURATION
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Basis, Quirk
from onnxfix.runtimes.ort.releases import releases

_MESSAGE = "products of uint8 by int8 saturate on x86 processors without VNNI"
QUIRKS = [
    Quirk(
        " ".join(INTEGER_KERNELS),
        _MESSAGE,
        Effect.WRONG,
        releases("cpu"),
        saturating_operands,
        kind=SATURATION,
        example=Example(13, "(uint8[2, 4] x) => (y) <int8[4, 2] w> { y = MatMulInteger(x, w) }", x=255, w=127),
        basis=Basis.SPECIFICATION,
        is_regional=True,
    ),
    Quirk(
        " ".join(LAYERS),
        f"the optimizer fuses a quantized layer into an integer kernel, whose {_MESSAGE}",
        Effect.WRONG,
        releases("cpu"),
        saturating_operands,
        kind=SATURATION,
        example=Example(
            13,
            "(uint8[2, 4] x) => (y) <int8[4, 2] w, uint8 z, int8 u>"
            " { a = DequantizeLinear(x, s, z) b = DequantizeLinear(w, s, u) y = MatMul(a, b) }",
            x=255,
            w=127,
            s=0.1,
            u=0,
        ),
        basis=Basis.SPECIFICATION,
        is_regional=True,
    ),
]

"""What TensorRT for RTX builds, and classic TensorRT 10 refuses in some release, by the source of its parser."""

from onnxfix.legality.example import Example
from onnxfix.legality.quirk import Basis
from onnxfix.runtimes.tensorrt.quirks import has_rank, refused
from onnxfix.runtimes.tensorrt.quirks.build_time_operands import sets_a_size

QUIRKS = [
    refused(
        "RMSNormalization RotaryEmbedding STFT Swish",
        "10 does not have this operator in all its releases",
        lambda node: True,
        Example(23, "(float[2, 4] x, float[4] scale) => (y) { y = RMSNormalization(x, scale) }"),
        basis=Basis.SOURCE,
    ),
    refused(
        "GridSample",
        "10 samples no volumes",
        has_rank(5),
        Example(20, "(float[1, 1, 2, 2, 2] x, float[1, 1, 1, 2, 3] grid) => (y) { y = GridSample(x, grid) }"),
        basis=Basis.SOURCE,
    ),
    refused(
        "OneHot",
        "10 cannot compute a size with OneHot",
        sets_a_size,
        Example(
            13,
            """(float[2, 1] x, int64 at) => (y) <int64 depth = {2}, int64[2] values = {1, 3}> {
                repeats = OneHot(at, depth, values) y = Tile(x, repeats)
            }""",
            at=1,
        ),
        basis=Basis.SOURCE,
    ),
]

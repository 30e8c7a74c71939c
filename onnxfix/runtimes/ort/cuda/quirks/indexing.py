"""The CUDA provider's quirks in ScatterElements and ScatterND."""

from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Basis, Quirk
from onnxfix.runtimes.ort.quirks.indexing import reduced_type
from onnxfix.runtimes.ort.releases import releases

QUIRKS = [
    Quirk(
        "ScatterND",
        "CUDA's ScatterND reduces only float32 and float16",
        Effect.FAILS,
        releases("cuda"),
        lambda node: reduced_type(node) not in (None, "float", "float16"),
        "not implemented for ScatterND operator",
        example=Example(
            16, '(int32[4] x, int32[2] u) => (y) { y = ScatterND<reduction = "add">(x, at, u) }', at=[[1], [3]]
        ),
    ),
    Quirk(
        "ScatterElements",
        "CUDA's ScatterElements reduces elements as if they were floats of the same width",
        Effect.WRONG,
        releases("cuda", last="1.29"),
        lambda node: reduced_type(node) not in (None, "double", "float", "float16", "int8"),
        example=Example(
            16,
            '(int32[4] x, int32[2] u) => (y) { y = ScatterElements<reduction = "add">(x, at, u) }',
            at=[1, 3],
            x=[-5, 1 << 30],
            u=[-7, 9],
        ),
        basis=Basis.SOURCE,
    ),
]

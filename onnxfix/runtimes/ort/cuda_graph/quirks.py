"""CUDA kernels that a CUDA graph cannot capture or replay.

A captured copy to the device records the host address, not the bytes, so that memory must outlive the capture.
"""

from onnxfix.legality.example import Example
from onnxfix.legality.problems import Effect
from onnxfix.legality.quirk import Quirk
from onnxfix.runtimes import Release
from onnxfix.runtimes.ort.cuda_graph import RUNTIME
from onnxfix.runtimes.ort.releases import releases


def _cuda_graph_releases(**versions: str) -> frozenset[Release]:
    return frozenset(release for release in releases(RUNTIME.kernels, **versions) if release.runtime == RUNTIME.name)


QUIRKS = [
    Quirk(
        "GatherND",
        "GatherND uploads its strides from memory that is freed before a CUDA graph is replayed",
        Effect.WRONG,
        _cuda_graph_releases(last="1.30"),
        example=Example(13, "(float[5, 4, 3] x, int64[3, 2] at) => (y) { y = GatherND(x, at) }"),
    ),
    Quirk(
        "com.microsoft::MatMulBnb4",
        "MatMulBnb4 uploads its codebook from memory that is freed before a CUDA graph is replayed",
        Effect.WRONG,
        _cuda_graph_releases(),
        example=Example(
            13,
            "(float[2, 32] x) => (y) <uint8[64] w, float[4] scales>"
            " { y = com.microsoft.MatMulBnb4<K = 32, N = 4, quant_type = 1, block_size = 32>(x, w, scales) }",
        ),
    ),
    Quirk(
        "com.microsoft::Inverse",
        "Inverse waits for the GPU to tell whether the matrix is singular, which cannot be captured",
        Effect.FAILS,
        _cuda_graph_releases(),
        example=Example(13, "(float[3, 3] x) => (y) { y = com.microsoft.Inverse(x) }"),
    ),
]

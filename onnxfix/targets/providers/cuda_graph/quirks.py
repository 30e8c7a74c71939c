"""CUDA kernels whose capture cannot be replayed. A captured upload keeps the host's address, not its bytes."""

from onnxfix.targets.example import Example
from onnxfix.targets.problems import Effect, Runtime, runtimes
from onnxfix.targets.providers.cuda_graph import PROVIDER
from onnxfix.targets.quirk import Quirk


def _captured(**releases: str) -> frozenset[Runtime]:
    return frozenset(runtime for runtime in runtimes(PROVIDER.kernels, **releases) if runtime.provider == PROVIDER.name)


QUIRKS = [
    Quirk(
        "GatherND",
        "GatherND uploads its strides from memory that is freed before a CUDA graph is replayed",
        Effect.WRONG,
        _captured(last="1.30"),
        example=Example(13, "(float[5, 4, 3] x, int64[3, 2] at) => (y) { y = GatherND(x, at) }"),
    ),
    Quirk(
        "com.microsoft::MatMulBnb4",
        "MatMulBnb4 uploads its codebook from memory that is freed before a CUDA graph is replayed",
        Effect.WRONG,
        _captured(),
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
        _captured(),
        example=Example(13, "(float[3, 3] x) => (y) { y = com.microsoft.Inverse(x) }"),
    ),
]

"""Sets of ONNX Runtime's releases, for quirks to name where they hold."""

from onnxfix.runtimes import Release
from onnxfix.runtimes.ort import cpu, cuda, cuda_graph, webgpu

_PROVIDERS = (cpu.RUNTIME, cuda.RUNTIME, cuda_graph.RUNTIME, webgpu.RUNTIME)


def releases(kernels: str | None = None, *, first: str = "0", last: str | None = None) -> frozenset[Release]:
    """The releases that use a provider's kernels, as in `releases("cuda", last="1.17")`. By default, all."""
    chosen = (provider for provider in _PROVIDERS if kernels in (None, provider.kernels))
    return frozenset(release for provider in chosen for release in provider.releases(first, last))


ORT = releases()

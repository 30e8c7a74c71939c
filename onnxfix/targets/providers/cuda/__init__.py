"""ONNX Runtime's CUDA provider."""

from onnxfix.targets.ort import OrtProvider
from onnxfix.targets.providers import cpu


class Cuda(OrtProvider):
    name = "cuda"
    title = "CUDA"
    example = "cuda@1.17"
    meaning = "Its CUDA provider: as for the CPU, and no node is stranded on the CPU."
    fallback = cpu.PROVIDER
    is_portable = True


PROVIDER = Cuda()

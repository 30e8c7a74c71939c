"""ONNX Runtime's CUDA provider."""

from typing import TYPE_CHECKING

from onnxfix.targets.ort import OrtProvider
from onnxfix.targets.providers import cpu

if TYPE_CHECKING:
    from onnxfix.runtime import Runner
    from onnxfix.runtime.pool import Pool


class Cuda(OrtProvider):
    name = "cuda"
    title = "CUDA"
    example = "cuda@1.17"
    meaning = "Its CUDA provider: as for the CPU, and no node is stranded on the CPU."
    fallback = cpu.PROVIDER
    is_portable = True
    copy_advice = "the target allows it; --target cuda-graph removes the copies that can be removed"

    def start(self, pool: "Pool", version: str | None) -> "Runner":
        from onnxfix.targets.providers.cuda import devices

        return devices.start(self, pool, version)


PROVIDER = Cuda()

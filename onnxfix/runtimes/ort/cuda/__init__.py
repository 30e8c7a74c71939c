"""ONNX Runtime's CUDA provider."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from onnxfix.runtimes import Trait, Version
from onnxfix.runtimes.ort import cpu
from onnxfix.runtimes.ort.provider import OrtProvider
from onnxfix.runtimes.runtime import TrafficRules

if TYPE_CHECKING:
    from onnxfix.runtimes import Runner
    from onnxfix.runtimes.pool import Pool


class Cuda(OrtProvider):
    name = "cuda"
    title = "CUDA"
    example = "cuda@1.17"
    meaning = "Its CUDA provider: as for the CPU, and no node is stranded on the CPU."
    fallback = cpu.RUNTIME
    places_without_device = True
    is_portable = True
    traffic = TrafficRules(
        copy_advice="the target allows it; --target cuda-graph removes the copies that can be removed"
    )

    def traits(self, version: Version) -> Collection[Trait]:
        return [*super().traits(version), Trait.PREFERS_FLOAT16, Trait.COMPUTES_IN_FLOAT16]

    def start(self, pool: "Pool", version: str | None) -> "Runner":
        from onnxfix.runtimes.ort.cuda import devices

        return devices.start(self, pool, version)


RUNTIME = Cuda()

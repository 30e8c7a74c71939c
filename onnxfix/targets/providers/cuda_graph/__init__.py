"""ONNX Runtime's CUDA provider with `enable_cuda_graph`, which captures a run once and then replays it."""

from typing import TYPE_CHECKING

from onnxfix.targets.provider import Traffic
from onnxfix.targets.providers.cuda import Cuda

if TYPE_CHECKING:
    from onnxfix.runtime.machines import Lab
    from onnxfix.runtime.rigs import Rig


class CudaGraph(Cuda):
    name = "cuda-graph"
    example = "cuda-graph@1.23"
    meaning = "As for CUDA, and enable_cuda_graph accepts it: no copy in mid-graph, and no control flow."
    is_portable = False
    forbidden = Traffic.UPLOAD | Traffic.READ_BACK | Traffic.CONTROL_FLOW
    refusal = "This session cannot use the graph capture feature as requested by the user"

    @property
    def kernels(self) -> str:
        return Cuda.name

    def rig(self, lab: "Lab", version: str | None) -> "Rig":
        from onnxfix.targets.providers.cuda import devices

        return devices.rig(lab, version, devices.CUDA._replace(settings=(("enable_cuda_graph", "1"),), replays=True))


PROVIDER = CudaGraph()

"""ONNX Runtime's CUDA provider with `enable_cuda_graph`, which captures a run once and then replays it."""

from typing import TYPE_CHECKING

from onnxfix.runtimes.ort.cuda import Cuda
from onnxfix.runtimes.runtime import Traffic

if TYPE_CHECKING:
    from onnxfix.runtimes import Runner
    from onnxfix.runtimes.pool import Pool


class CudaGraph(Cuda):
    name = "cuda-graph"
    example = "cuda-graph@1.23"
    meaning = "As for CUDA, and enable_cuda_graph accepts it: no copy in mid-graph, and no control flow."
    is_portable = False
    traffic = Cuda.traffic._replace(
        forbidden=Traffic.UPLOAD | Traffic.READ_BACK | Traffic.CONTROL_FLOW,
        refusal="This session cannot use the graph capture feature as requested by the user",
    )

    @property
    def kernels(self) -> str:
        return Cuda.name

    def start(self, pool: "Pool", version: str | None) -> "Runner":
        from onnxfix.runtimes.ort.cuda import devices

        return devices.start(
            self, pool, version, devices.CUDA._replace(settings=(("enable_cuda_graph", "1"),), replays=True)
        )


RUNTIME = CudaGraph()

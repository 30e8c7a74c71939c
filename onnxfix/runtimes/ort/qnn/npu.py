"""The runner for QNN: on a Snapdragon's NPU, or else in Qualcomm's emulation of one."""

from pathlib import Path

import onnx
import onnx_ir as ir

from onnxfix.runtimes import Placement, RunFailure, Runner, Runtime, Unavailable
from onnxfix.runtimes.install.environments import Environment
from onnxfix.runtimes.ort import installations
from onnxfix.runtimes.ort.process import Backend
from onnxfix.runtimes.ort.runners import ProviderRunner
from onnxfix.runtimes.pool import Pool

PLUGIN = "onnxruntime_qnn"
EMULATION = "Qualcomm's emulation, not an NPU"
_SNAPDRAGON_X_ELITE = {"soc_model": "60", "htp_arch": "73"}
# Loading the back end takes four times as long as the rest of a small session.
_ANCHOR = '<ir_version: 8, opset_import: ["": 13]> anchor (float[2] x) => (float[2] y) { y = Relu(x) }'


class QnnRunner(ProviderRunner):
    rounds_float32 = True
    declines_lone_nodes = False

    def place(self, model: Path, graph: ir.Graph) -> Placement:
        """Even arithmetic on sizes counts, since it cuts the graph into partitions."""
        logged = self.process.place(model, self.backend, level=self.level, keeps=True)
        return Placement(tuple(logged.on_host(graph)), logged.copies, logged.on_device)


def start(runtime: Runtime, pool: Pool, environment: Environment) -> Runner:
    process = installations.started(pool, environment)
    process.may_stay_warm = environment != Environment()  # onnxfix's own also computes references, without the plugin
    try:
        plugin = process.call("describe_plugin", plugin=PLUGIN)
        library = process.call("ask_plugin", plugin=PLUGIN, function="get_qnn_htp_path")
    except RunFailure as failure:
        raise Unavailable(f"the QNN provider does not load: {failure}") from failure
    if plugin["device"] is None:
        raise Unavailable("the QNN provider finds no device")
    is_real = plugin["device"]["type"] == "NPU"
    settings = {"backend_path": library, "offload_graph_io_quantization": "0"} | (
        {} if is_real else _SNAPDRAGON_X_ELITE
    )
    backend = Backend(
        "qnn", tuple(settings.items()), PLUGIN, anchor=onnx.parser.parse_model(_ANCHOR).SerializeToString()
    )
    runner = QnnRunner(runtime, process, backend, "NPU" if is_real else EMULATION)
    runner.version = plugin["version"]
    return runner

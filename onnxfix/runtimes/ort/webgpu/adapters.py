"""The runner for WebGPU: on the machine's GPU, or else on a software adapter, which also computes real outputs."""

import importlib.util
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from onnxfix.runtimes import Placement, RunFailure, Runner, Runtime, Unavailable
from onnxfix.runtimes.install import environments
from onnxfix.runtimes.install.environments import Environment
from onnxfix.runtimes.ort import installations
from onnxfix.runtimes.ort.process import Backend, OrtProcess
from onnxfix.runtimes.ort.runners import OrtRunner, probe
from onnxfix.runtimes.ort.tables import plugin_table
from onnxfix.runtimes.ort.webgpu import RUNTIME, host_nodes
from onnxfix.runtimes.pool import Pool

PLUGIN = RUNTIME.plugin
WEBGPU = Backend("webgpu", plugin=PLUGIN)
SOFTWARE = "a software adapter"
NO_PLUGIN = 'its plugin is not installed; `pip install "onnxfix[webgpu]"` or --prove brings it'
NO_ADAPTER = (
    "there is no adapter. Without a GPU, on Linux, install Mesa's lavapipe and the Vulkan loader, say from conda-forge "
    "(mesa-lavapipe, libvulkan-loader), and set VK_DRIVER_FILES and LD_LIBRARY_PATH"
)
_DOWNLOAD = "about 50 MB"  # all under open-source licences
_PROBE = """<ir_version: 8, opset_import: ["": 13]>
probe () => (float[1] y) <float[1] x = {2}> { y = Neg(x) }"""


class WebGpuRunner(OrtRunner):
    def place(self, model: Path, graph: ir.Graph) -> Placement:
        logged = self.process.place(model, self.backend, level=self.level)
        return Placement(tuple(host_nodes.stranded(logged, graph)), logged.copies)


def start(runtime: Runtime, pool: Pool, version: str | None) -> Runner:
    if not pool.options.may_use_gpu:
        raise Unavailable("--device cpu")
    process = installations.started(pool, _admitting_software(_environment(pool, version)))
    adapter = pool.once((process.environment, WEBGPU), partial(working_adapter, process))
    return WebGpuRunner(runtime, process, WEBGPU, adapter)


def working_adapter(process: OrtProcess) -> str:
    """The adapter's name. This runs a model, since the plugin lists a device even if there is no adapter."""
    try:
        device = process.call("describe_plugin", plugin=PLUGIN)["device"]
    except RunFailure as failure:
        raise Unavailable(NO_PLUGIN if "No module named" in str(failure) else str(failure)) from failure
    try:
        probe(process, _PROBE, WEBGPU)
    except RunFailure as failure:
        raise Unavailable(NO_ADAPTER) from failure
    if device["type"] == "CPU":
        return SOFTWARE
    return str(device.get("Description") or f"{device['vendor']} GPU".strip())


def install(
    version: str,
    progress: environments.Progress,
    plugin: str | None = None,
    *,
    timeout: float = environments.INSTALL_SECONDS,
) -> Environment:
    """Install ONNX Runtime with the plugin: by default, the version that the release's table was read from."""
    plugin = plugin or _known_plugin(version)
    name, requirements = _name(version, plugin), _requirements(version, plugin)
    return _admitting_software(environments.install(name, requirements, progress, terms=_DOWNLOAD, timeout=timeout))


def cached(version: str) -> Environment | None:
    plugin = _known_plugin(version)
    return environments.cached(_name(version, plugin), _requirements(version, plugin))


def _requirements(version: str, plugin: str) -> list[str]:
    return [f"onnxruntime=={version}", f"onnxruntime-ep-webgpu=={plugin}", "numpy"]


def _admitting_software(environment: Environment) -> Environment:
    """The same environment, with the plugin allowed to use a software adapter if it finds no GPU."""
    return replace(environment, settings=(("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1"),))


def _known_plugin(version: str) -> str:
    return plugin_table(RUNTIME.name, RUNTIME.at(version).version).version


def _name(version: str, plugin: str) -> str:
    return f"webgpu-{plugin}-onnxruntime-{version}"


def _environment(pool: Pool, version: str | None) -> Environment:
    """The environment in `--python`, else onnxfix's own if it has the plugin, else one from the cache."""
    if users := installations.users(pool):
        return users.environment
    if (own := installations.own(pool)) and version in (None, own.version) and importlib.util.find_spec(PLUGIN):
        return own.environment
    if not version or not (pool.options.prove or cached(version)):
        raise Unavailable(NO_PLUGIN)
    name = f"WebGPU for ORT {version}"
    return pool.environment(name, cached(version), partial(install, version, pool.options.progress))

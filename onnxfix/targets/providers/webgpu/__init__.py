"""ONNX Runtime's WebGPU provider, which is also the one in onnxruntime-web, at its default options."""

from typing import TYPE_CHECKING

from onnxfix.tables import releases_with
from onnxfix.targets.ort import OrtProvider
from onnxfix.targets.provider import Traffic
from onnxfix.targets.providers import cpu

if TYPE_CHECKING:
    import onnx_ir as ir

    from onnxfix.runtime import Environment, Runner
    from onnxfix.runtime.pool import Pool


class WebGpu(OrtProvider):
    name = "webgpu"
    title = "WebGPU"
    example = "webgpu"
    meaning = "Its WebGPU provider, as in a browser: it is right, and nothing is read back from the GPU in mid-graph."
    plugin = "onnxruntime_ep_webgpu"
    releases = releases_with(name)
    fallback = cpu.PROVIDER
    forbidden, expected = Traffic.READ_BACK, Traffic.UPLOAD
    # It is asked twice, before and after its layout is changed. The second time it takes what it had spared.
    spares_sizes = False

    def default_version(self) -> str:
        return str(self.releases[-1])

    def may_leave(self, node: "ir.Node") -> bool:
        from onnxfix.targets.providers.webgpu import residence

        return residence.may_stay_on_host(node)

    def install(self, version: str) -> "Environment":
        from onnxfix.targets.providers.webgpu import adapters

        return adapters.install(version, lambda _: None)

    def start(self, pool: "Pool", version: str | None) -> "Runner":
        from onnxfix.targets.providers.webgpu import adapters

        return adapters.start(self, pool, version)


PROVIDER = WebGpu()

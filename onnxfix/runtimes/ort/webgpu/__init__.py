"""ONNX Runtime's WebGPU provider, which is also the one in onnxruntime-web, at its default options."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from onnxfix.runtimes import Trait, Version
from onnxfix.runtimes.ort import cpu
from onnxfix.runtimes.ort.provider import OrtProvider
from onnxfix.runtimes.ort.tables import versions_with
from onnxfix.runtimes.runtime import Traffic, TrafficRules

if TYPE_CHECKING:
    import onnx_ir as ir

    from onnxfix.runtimes import Runner
    from onnxfix.runtimes.pool import Pool


class WebGpu(OrtProvider):
    name = "webgpu"
    title = "WebGPU"
    example = "webgpu"
    meaning = "Its WebGPU provider, as in a browser: it is right, and nothing is read back from the GPU in mid-graph."
    plugin = "onnxruntime_ep_webgpu"
    versions = versions_with(name)
    fallback = cpu.RUNTIME
    traffic = TrafficRules(forbidden=Traffic.READ_BACK, expected=Traffic.UPLOAD)
    # The graph is partitioned before and after the layout transform. The second pass claims the shape arithmetic too.
    spares_sizes = False

    def installed_version(self) -> None:
        """A browser has its own, so a bare target means the newest version that is known."""

    def traits(self, version: Version) -> Collection[Trait]:
        return [*super().traits(version), Trait.COMPUTES_IN_FLOAT16, Trait.ACCUMULATES_IN_FLOAT16]

    def may_leave(self, node: "ir.Node") -> bool:
        from onnxfix.runtimes.ort.webgpu import host_nodes

        return host_nodes.may_stay_on_host(node)

    def start(self, pool: "Pool", version: str | None) -> "Runner":
        from onnxfix.runtimes.ort.webgpu import adapters

        return adapters.start(self, pool, version)


RUNTIME = WebGpu()

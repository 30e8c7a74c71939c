"""NVIDIA's TensorRT: the whole model parses, and builds into one engine."""

from typing import TYPE_CHECKING

from onnxfix.tables import Release, Signature
from onnxfix.targets.provider import Choice, Provider
from onnxfix.targets.providers.tensorrt import table

if TYPE_CHECKING:
    from onnxfix.runtime import Runner
    from onnxfix.runtime.pool import Pool


class TensorRt(Provider):
    name, title = "tensorrt", "TensorRT"
    example = "tensorrt"
    meaning = "The whole model parses and builds into one TensorRT engine, with no plugins."
    verb = "built"

    def has_kernel(self, signature: Signature, release: Release) -> bool:
        return table.accepts(signature)

    def choose(self, version: str | None, onward: bool) -> Choice:
        note = f"The tables for TensorRT are those of TensorRT for RTX {table.version()}."
        return super().choose(version, onward)._replace(versions=(table.version(),), notes=(note,))

    def start(self, pool: "Pool", version: str | None) -> "Runner":
        from onnxfix.targets.providers.tensorrt import engines

        return engines.start(self, pool, version)

    def is_in_users_python(self, pool: "Pool") -> bool:
        from onnxfix.targets.providers.tensorrt import engines

        return engines.users(pool) is not None


PROVIDER = TensorRt()

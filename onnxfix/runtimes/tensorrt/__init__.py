"""NVIDIA's TensorRT: the whole model parses, and builds into one engine."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from onnxfix.runtimes import Trait
from onnxfix.runtimes.runtime import Choice, Message, Runtime
from onnxfix.runtimes.tensorrt import table
from onnxfix.runtimes.versions import Version
from onnxfix.signatures import Signature

if TYPE_CHECKING:
    from onnxfix.runtimes import Runner
    from onnxfix.runtimes.pool import Pool


class TensorRt(Runtime):
    name, title = "tensorrt", "TensorRT"
    example = "tensorrt"
    meaning = "The whole model parses and builds into one TensorRT engine, with no plugins."
    verb = "built"

    def has_kernel(self, signature: Signature, version: Version) -> bool:
        return table.accepts(signature)

    def traits(self, version: Version) -> Collection[Trait]:
        return (
            Trait.FORGIVES_THE_FILE,
            Trait.NEEDS_UNIQUE_LAYER_NAMES,
            Trait.TIES_DIMENSION_NAMES,
            Trait.LACKS_INTEGER_TYPES,
            Trait.COMPUTES_IN_FLOAT16,
        )

    def holds_type(self, name: str) -> bool:
        return name in table.interface_types()

    def messages(self) -> Sequence[Message]:
        from onnxfix.runtimes.tensorrt.messages import MESSAGES

        return MESSAGES

    def choose(self, asked: str | None, onward: bool) -> Choice:
        note = f"The tables for TensorRT are those of TensorRT for RTX {table.version()}."
        return super().choose(asked, onward)._replace(to_try=(table.version(),), notes=(note,))

    def start(self, pool: "Pool", version: str | None) -> "Runner":
        from onnxfix.runtimes.tensorrt import engines

        return engines.start(self, pool, version)

    def is_in_users_python(self, pool: "Pool") -> bool:
        from onnxfix.runtimes.tensorrt import engines

        return engines.users(pool) is not None


RUNTIME = TensorRt()

"""ONNX Runtime's CPU provider."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from onnxfix.runtimes.ort.provider import OrtProvider
from onnxfix.runtimes.runtime import Message
from onnxfix.runtimes.versions import Version
from onnxfix.signatures import Signature

if TYPE_CHECKING:
    from onnxfix.runtimes import Runner
    from onnxfix.runtimes.pool import Pool


class Cpu(OrtProvider):
    name = "cpu"
    title = "the CPU"
    example = "cpu@1.20, cpu@1.17.3"
    meaning = "ONNX Runtime's CPU provider in that release: it loads, and is right."
    is_portable = is_reference = True

    def start(self, pool: "Pool", version: str | None) -> "Runner":
        from onnxfix.runtimes.ort import installations
        from onnxfix.runtimes.ort.runners import OrtRunner

        return OrtRunner(self, installations.find(pool, version))

    def messages(self) -> Sequence[Message]:
        """The messages of all of ONNX Runtime's providers, in one list because their order matters."""
        from onnxfix.runtimes.ort import ambiguous_messages, messages

        return [*messages.MESSAGES, *ambiguous_messages.MESSAGES]

    def has_kernel(self, signature: Signature, version: Version) -> bool:
        """A float16 node without a kernel runs in float32. ONNX Runtime decides that by the input types alone."""
        if super().has_kernel(signature, version):
            return True
        if "float16" not in signature.inputs or _is_misinlined(signature, version):
            return False
        inputs, outputs = (
            tuple("float" if name == "float16" else name for name in types)
            for types in (signature.inputs, signature.outputs)
        )
        return super().has_kernel(signature._replace(inputs=inputs, outputs=outputs), version)


def _is_misinlined(signature: Signature, version: Version) -> bool:
    """Whether ONNX Runtime inlines this float16 node, before it could widen it, into a body that does not load."""
    from onnxfix.runtimes.ort.function_bodies import OLDEST_INLINER, can_inline

    if signature.op == "MeanVarianceNormalization":  # its epsilon is always a float32
        return version == OLDEST_INLINER or can_inline(signature.op, signature.opset)
    # The oldest release inlines the body of opset 13 into a model of any opset.
    return signature.op in ("LogSoftmax", "Softmax") and version == OLDEST_INLINER and signature.opset >= 18


RUNTIME = Cpu()

"""ONNX Runtime's CPU provider."""

from typing import TYPE_CHECKING

from onnxfix.tables import Release, Signature
from onnxfix.targets.ort import OrtProvider

if TYPE_CHECKING:
    from onnxfix.runtime import Runner
    from onnxfix.runtime.pool import Pool

_OLDEST_INLINER = Release(1, 16)  # it inlines the body of opset 13 into a model of any opset


class Cpu(OrtProvider):
    name = "cpu"
    title = "the CPU"
    example = "cpu@1.20, cpu@1.17.3"
    meaning = "ONNX Runtime's CPU provider in that release: it loads, and is right."
    is_portable = is_reference = True

    def start(self, pool: "Pool", version: str | None) -> "Runner":
        from onnxfix.targets.ort import installations
        from onnxfix.targets.ort.runners import OrtRunner

        return OrtRunner(self, installations.find(pool, version))

    def has_kernel(self, signature: Signature, release: Release) -> bool:
        """A float16 node that has no kernel runs in float32. ONNX Runtime goes by its inputs alone."""
        if super().has_kernel(signature, release):
            return True
        if "float16" not in signature.inputs or _is_misinlined(signature, release):
            return False
        inputs, outputs = (
            tuple("float" if name == "float16" else name for name in types)
            for types in (signature.inputs, signature.outputs)
        )
        return super().has_kernel(signature._replace(inputs=inputs, outputs=outputs), release)


def _is_misinlined(signature: Signature, release: Release) -> bool:
    """Inlining comes before float16 is widened, and these bodies do not load."""
    from onnxfix.targets.ort.inlining import can_inline

    if signature.op == "MeanVarianceNormalization":  # its epsilon is always a float32
        return release == _OLDEST_INLINER or can_inline(signature.op, signature.opset)
    return signature.op in ("LogSoftmax", "Softmax") and release == _OLDEST_INLINER and signature.opset >= 18


PROVIDER = Cpu()

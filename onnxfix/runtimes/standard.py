"""The ONNX standard itself, as `onnx.checker` enforces it."""

import re
from collections.abc import Collection
from pathlib import Path

from onnxfix.errors import OnnxfixError
from onnxfix.runtimes import Trait
from onnxfix.runtimes.runtime import Choice, Refusal, Runtime
from onnxfix.runtimes.versions import Version
from onnxfix.signatures import Signature

OLDEST_OPSET = 7


class Standard(Runtime):
    name = "onnx"
    title = "the standard"
    example = "onnx, onnx@17"
    meaning = "Standard operators only, of at most that opset."

    def has_kernel(self, signature: Signature, version: Version) -> bool:
        """The standard defines whatever fits a schema."""
        return True

    def traits(self, version: Version) -> Collection[Trait]:
        return [Trait.PREFERS_FLOAT16]  # this target represents any runtime

    def choose(self, asked: str | None, onward: bool) -> Choice:
        if asked and (onward or not re.fullmatch(r"[0-9]{1,3}", asked) or int(asked) < OLDEST_OPSET):
            raise OnnxfixError(f"the target onnx takes one opset of {OLDEST_OPSET} or more, as in onnx@17")
        return Choice(self.versions, max_opset=int(asked) if asked else None)

    def objection(self, model: Path) -> Refusal | None:
        import onnx

        try:
            onnx.checker.check_model(model, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            return Refusal("invalid-node", "onnx.checker rejects the model", " ".join(str(error).split()))
        return None


RUNTIME = Standard()

"""The ONNX standard itself, as `onnx.checker` enforces it."""

import re
from pathlib import Path

from onnxfix.errors import OnnxfixError
from onnxfix.tables import Release, Signature
from onnxfix.targets.provider import Choice, Provider

OLDEST_OPSET = 7


class Standard(Provider):
    name = "onnx"
    title = "the standard"
    example = "onnx, onnx@17"
    meaning = "Standard operators only, of at most that opset."

    checker = "onnx.checker"

    def has_kernel(self, signature: Signature, release: Release) -> bool:
        """The standard defines whatever fits a schema."""
        return True

    def choose(self, version: str | None, onward: bool) -> Choice:
        if version and (onward or not re.fullmatch(r"[0-9]{1,3}", version) or int(version) < OLDEST_OPSET):
            raise OnnxfixError(f"the target onnx takes one opset of {OLDEST_OPSET} or more, as in onnx@17")
        return Choice(self.releases, max_opset=int(version) if version else None)

    def objection(self, model: Path) -> str | None:
        import onnx

        try:
            onnx.checker.check_model(model, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            return " ".join(str(error).split())
        return None


PROVIDER = Standard()

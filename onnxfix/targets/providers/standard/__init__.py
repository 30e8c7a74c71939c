"""The ONNX standard itself, as `onnx.checker` enforces it."""

import re

from onnxfix.errors import OnnxfixError
from onnxfix.tables import Release, Signature
from onnxfix.targets.provider import Choice, Provider

OLDEST_OPSET = 7


class Standard(Provider):
    name = "onnx"
    title = "the standard"
    example = "onnx, onnx@17"
    meaning = "Standard operators only, of at most that opset."

    def has_kernel(self, signature: Signature, release: Release) -> bool:
        """The standard defines whatever fits a schema."""
        return True

    def choose(self, version: str | None, onward: bool) -> Choice:
        if version and (onward or not re.fullmatch(r"[0-9]{1,3}", version) or int(version) < OLDEST_OPSET):
            raise OnnxfixError(f"the target onnx takes one opset of {OLDEST_OPSET} or more, as in onnx@17")
        return Choice(self.releases, max_opset=int(version) if version else None)


PROVIDER = Standard()

"""The kinds of failure that onnxfix knows, and the ONNX Runtime messages by which each is recognised."""

import re
from typing import NamedTuple


class Kind(NamedTuple):
    explanation: str
    signs: tuple[str, ...] = ()  # regular expressions
    command: str | None = "onnxfix repair model.onnx repaired.onnx --target cuda@RELEASE"


# The most specific signs come first.
KINDS = {
    "saved-optimized": Kind(
        "The file was saved by ONNX Runtime's optimizer, which ties it to the provider and release that saved it.",
        (r"implementation for Memcpy(To|From)Host", r"name:'activation'", r"unsupported conv activation"),
    ),
    "ir-version": Kind("The file's IR version is newer than the release.", (r"Unsupported model IR version",)),
    "opset": Kind("The model imports an opset that is newer than the release.", (r"is under development",)),
    "no-kernel": Kind(
        "The release has no kernel for this operator version and element type.",
        (r"Could not find an implementation for",),
    ),
    "no-cuda-kernel": Kind(
        "The CUDA provider has no kernel for a node, so tensors travel to the CPU and back in every run.",
        (r"kernel not found in registries", r"Memcpy nodes are added"),
    ),
    "unknown-operator": Kind(
        "The release does not know the operator: it is newer, a vendor's own, or not part of the model's opset.",
        (r"is not a registered function/op", r"No Op registered for"),
    ),
    "not-standard": Kind("The operator is not part of ONNX, so other runtimes cannot load it."),
    "invalid-node": Kind("A node breaks its operator's schema.", (r"Type Error", r"Unrecognized attribute")),
    "quirk": Kind("The release has a kernel for the operator, but refuses this use of it or computes it wrongly."),
}


def recognise(message: str) -> str | None:
    """The kind of failure behind a message, however a terminal has wrapped it."""
    text = " ".join(message.split())
    return next((name for name, kind in KINDS.items() if any(re.search(s, text, re.I) for s in kind.signs)), None)

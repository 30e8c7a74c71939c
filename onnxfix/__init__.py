"""Make an ONNX model load, stay on the GPU and give the same answers on the ONNX Runtime that you deploy."""

import importlib
from typing import TYPE_CHECKING, Any

from onnxfix._version import __version__
from onnxfix.errors import MismatchError, OnnxfixError, Unsupported

if TYPE_CHECKING:
    from onnxfix.api import Result, check, repair, verify
    from onnxfix.batch import repair_many
    from onnxfix.findings import Finding, Fix
    from onnxfix.graph import Builder
    from onnxfix.report import Report
    from onnxfix.rewrite import Pass, rewrites
    from onnxfix.verification.claims import Verification

__all__ = [
    "Builder",
    "Finding",
    "Fix",
    "MismatchError",
    "OnnxfixError",
    "Pass",
    "Report",
    "Result",
    "Unsupported",
    "Verification",
    "__version__",
    "check",
    "repair",
    "repair_many",
    "rewrites",
    "verify",
]

# Imported on first use, so that `onnxfix --help` does not wait for onnx.
_LAZY_EXPORTS = {
    "api": ("Result", "check", "repair", "verify"),
    "batch": ("repair_many",),
    "verification.claims": ("Verification",),
    "findings": ("Finding", "Fix"),
    "graph": ("Builder",),
    "report": ("Report",),
    "rewrite": ("Pass", "rewrites"),
}


def __getattr__(name: str) -> Any:
    for module, names in _LAZY_EXPORTS.items():
        if name in names:
            return getattr(importlib.import_module(f"onnxfix.{module}"), name)
    raise AttributeError(f"module 'onnxfix' has no attribute {name!r}")

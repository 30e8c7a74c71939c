"""The kinds of pass, and the engine that chooses and applies them."""

from onnxfix.errors import Unsupported
from onnxfix.rewrite.opset_steps import Step
from onnxfix.rewrite.pass_forms import (
    Cleanup,
    Context,
    Defect,
    ModelPass,
    Pass,
    Remedy,
    Stage,
    Staged,
    relocates,
    repairs,
    rewrites,
    tidies,
    written_anew,
)

__all__ = [
    "Cleanup",
    "Context",
    "Defect",
    "ModelPass",
    "Pass",
    "Remedy",
    "Stage",
    "Staged",
    "Step",
    "Unsupported",
    "relocates",
    "repairs",
    "rewrites",
    "tidies",
    "written_anew",
]

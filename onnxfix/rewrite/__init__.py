"""What passes are made of, and the machinery that applies them."""

from onnxfix.errors import Unsupported
from onnxfix.rewrite.rules import Context, Defect, ModelPass, Pass, Stage, repairs, rewrites
from onnxfix.rewrite.steps import Step

__all__ = ["Context", "Defect", "ModelPass", "Pass", "Stage", "Step", "Unsupported", "repairs", "rewrites"]

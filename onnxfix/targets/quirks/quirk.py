"""What the tables cannot show: a kernel that is registered, yet refuses a node or computes it wrongly."""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from onnxfix.targets.target import Effect, Problem, Runtime


@dataclass(frozen=True)
class Quirk:
    """A condition on operator, attributes, types and release. `when` sees the node in any version of its operator."""

    ops: str  # separated by spaces
    message: str
    effect: Effect
    on: frozenset[Runtime]
    when: Callable[[ir.Node], object] = lambda node: True
    error: str = ""
    kind: str = "quirk"

    def problem(self, stranded: frozenset[Runtime]) -> Problem:
        """Where CUDA leaves the node to the CPU, it inherits the CPU's quirks."""
        inherited = {runtime for runtime in stranded if Runtime("cpu", runtime.release) in self.on}
        return Problem(self.kind, self.message, self.effect, self.on | inherited, self.error)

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

    def problem(self, on_cpu: frozenset[Runtime]) -> Problem:
        """Where CUDA leaves the node to the CPU, the node has the CPU's quirks in place of CUDA's."""
        inherited = {runtime for runtime in on_cpu if Runtime("cpu", runtime.release) in self.on}
        return Problem(self.kind, self.message, self.effect, (self.on - on_cpu) | inherited, self.error)


def is_model_input(value: ir.Value | None) -> bool:
    """For a quirk that only some values set off: a caller may pass any, but those that a model computes are trusted."""
    return value is not None and value.producer() is None and value.const_value is None

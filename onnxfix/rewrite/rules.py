"""The two forms of a repair: a `Pass` rewrites one illegal node, a `ModelPass` mends what no single node shows."""

import enum
import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from onnxfix.graph import Builder, Editor, Outputs
from onnxfix.targets import Problem, Target

ANY_OP = "*"

Rewrite = Callable[[Builder, ir.Node], Outputs | Iterator[Outputs]]


@dataclass(frozen=True)
class _Documented:
    name: str
    doc: str

    @property
    def summary(self) -> str:
        """The first paragraph, which reports print as what was done."""
        return " ".join(self.doc.split("\n\n")[0].split())


@dataclass(frozen=True)
class Pass(_Documented):
    """Offers a replacement for a node that the target rejects. It is used only if it leaves the model better off."""

    ops: tuple[str, ...]
    opset: int | None
    rewrite: Rewrite


def rewrites(*ops: str, opset: int | None = None) -> Callable[[Rewrite], Pass]:
    """Make a `Pass` of a function `(op: Builder, node) -> outputs`, named and documented by that function.

    The function receives the node as `opset` spells it and emits nodes for that opset; onnxfix converts both.
    Without `opset`, it gets the node as it is. It raises `Unsupported` to refuse. A generator yields alternatives.
    """
    return lambda function: Pass(*_name_and_doc(function), ops, opset, function)


class Stage(enum.IntEnum):
    """When a `ModelPass` runs."""

    STRUCTURE = enum.auto()  # on the file as it is: functions are not inlined, no types are inferred
    TYPES = enum.auto()  # on a sorted, inlined and typed model, to make it valid
    PATTERNS = enum.auto()  # on groups of nodes; runs again after single nodes have been rewritten
    TIDY = enum.auto()  # on what rewrites left behind; reports nothing
    HEADER = enum.auto()  # on the finished model


@dataclass(frozen=True)
class Context:
    editor: Editor
    target: Target
    block_size: int | None = None
    freeze_initializers: bool = False

    @property
    def model(self) -> ir.Model:
        return self.editor.model


@dataclass(frozen=True)
class Defect:
    """A problem with either `mend`, or the `reason` that there is no repair.

    `mend` is called before the pass resumes, if the target minds the problem and any `loss` is allowed.
    """

    problem: Problem
    where: str = ""
    mend: Callable[[], object] | None = None
    reason: str | None = None
    loss: str | None = None
    description: str | None = None  # what `mend` does, where the pass's summary is not precise enough
    is_forced: bool = False  # reading the file has mended it, so if that is refused, nothing may be written anew
    needs_block_size: int | None = None  # the original is right only on a CPU with this NCHWc block size


@dataclass(frozen=True)
class ModelPass(_Documented):
    stage: Stage
    order: int
    find: Callable[[Context], Iterable[Defect]]


def repairs(stage: Stage, order: int = 0) -> Callable[[Callable[[Context], Iterable[Defect]]], ModelPass]:
    """Make a `ModelPass` of a function that yields defects. Within a stage, a lower `order` runs first."""
    return lambda function: ModelPass(*_name_and_doc(function), stage, order, function)


def _name_and_doc(function: Callable[..., object]) -> tuple[str, str]:
    name = function.__name__.strip("_").replace("_", "-")
    return name, inspect.getdoc(function) or name

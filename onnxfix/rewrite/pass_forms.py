"""The kinds of pass, and the decorators that define them.

A `Pass` rewrites one node that the target rejects. A `ModelPass` finds and mends what no single node shows. A `Remedy`
removes traffic between host and device. A `Cleanup` removes what rewrites left behind, and reports nothing.
"""

import enum
import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import onnx_ir as ir

from onnxfix.findings import Premise
from onnxfix.graph import Builder, Editor, Outputs
from onnxfix.legality import Problem, Target
from onnxfix.legality.placement import Layout
from onnxfix.options import RepairOptions

ANY_OP = "*"

Rewrite = Callable[[Builder, ir.Node], Outputs | Iterator[Outputs]]


@dataclass(frozen=True)
class _Documented:
    name: str
    doc: str

    @cached_property
    def summary(self) -> str:
        """The first paragraph, which reports print as what was done."""
        return " ".join(self.doc.split("\n\n")[0].split())


@dataclass(frozen=True)
class Pass(_Documented):
    """Offers a replacement for a node that the target rejects. It is used only if it leaves the model better off."""

    ops: tuple[str, ...]
    opset: int | None
    rewrite: Rewrite
    only_for: str | None = None  # a kind of problem
    goes_first: bool = False
    keeps_fused: bool = False


def rewrites(*ops: str, opset: int | None = None, only_for: str | None = None) -> Callable[[Rewrite], Pass]:
    """Make a `Pass` of a function `(op: Builder, node) -> outputs`, named and documented by that function.

    The function receives the node as `opset` spells it and emits nodes for that opset; onnxfix converts both.
    Without `opset`, it gets the node as it is. It raises `Unsupported` to refuse. A generator yields alternatives.
    With `only_for`, it is tried only on a node that has a problem of that kind.
    """
    return lambda function: Pass(*_name_and_doc(function), ops, opset, function, only_for)


def goes_first(rewrite: Pass) -> Pass:
    """Mark a pass to be tried first, because no other gives a better result wherever it applies."""
    return replace(rewrite, goes_first=True)


def keeps_fused(rewrite: Pass) -> Pass:
    """Mark a pass that offers another fused kernel. Its offer counts only if the target accepts it unchanged."""
    return replace(rewrite, keeps_fused=True)


class Stage(enum.IntEnum):
    """The stages in which passes over the whole model run, in order."""

    STRUCTURE = enum.auto()  # on the file as it is: functions are not inlined, no types are inferred
    TYPES = enum.auto()  # on a sorted, inlined and typed model, to make it valid
    PATTERNS = enum.auto()  # on groups of nodes; runs again after single nodes have been rewritten
    TIDY = enum.auto()  # on what rewrites left behind
    PLACEMENT = enum.auto()  # on a model whose nodes are as legal as they get
    HEADER = enum.auto()  # on the finished model


@dataclass(frozen=True)
class Context:
    editor: Editor
    target: Target
    options: RepairOptions
    pass_errors: dict[str, str] = field(default_factory=dict)  # the first exception of each user's node pass, by name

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
    # If it is not mended, the file stays as it is: reading has mended it already, or no other repair is of use.
    is_forced: bool = False
    premise: Premise | None = None
    caveat: str | None = None  # the unusual inputs for which the mended model differs


def written_anew() -> None:
    """The `mend` for a defect that reading the file removed. Writing the model is all that it takes to repair it."""


@dataclass(frozen=True)
class ModelPass(_Documented):
    """Finds defects in the whole model. From the TYPES stage on, mends are kept only if the graph is no worse off."""

    find: Callable[[Context], Iterable[Defect]]


def repairs(function: Callable[[Context], Iterable[Defect]]) -> ModelPass:
    return ModelPass(*_name_and_doc(function), function)


@dataclass(frozen=True)
class Remedy(_Documented):
    """Edits the graph, given its predicted placement. The edit is undone unless it reduces CPU work or copies."""

    apply: Callable[[Editor, Layout], None]


def relocates(function: Callable[[Editor, Layout], None]) -> Remedy:
    return Remedy(*_name_and_doc(function), function)


@dataclass(frozen=True)
class Cleanup(_Documented):
    tidy: Callable[[Context], None]


def tidies(function: Callable[[Context], None]) -> Cleanup:
    return Cleanup(*_name_and_doc(function), function)


Staged = ModelPass | Remedy | Cleanup


def _name_and_doc(function: Callable[..., object]) -> tuple[str, str]:
    name = function.__name__.strip("_").replace("_", "-")
    return name, inspect.getdoc(function) or name

"""What verification is given, and what it hands back."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from onnxfix import files
from onnxfix.findings import Premise
from onnxfix.options import PathLike
from onnxfix.targets import Problem, Target
from onnxfix.verification.verdict import Verification


@dataclass(frozen=True, kw_only=True)
class Pair:
    original: files.Source
    result: files.Source
    target: Target
    problems_before: Collection[Problem] = ()  # what the tables know of each, on any runtime
    problems_after: Collection[Problem] = ()
    authors: Mapping[str, str] = field(default_factory=dict)  # value name -> the pass that rewrote its producer
    premises: Sequence[Premise] = ()
    is_lossy: bool = False  # the result may compute in narrower types than the original
    frozen_shapes: Mapping[str, int | Sequence[int]] = field(default_factory=dict)  # all that the result takes
    data_root: PathLike | None = None
    in_standard_operators: Callable[[Path], ir.Model | None] = lambda path: None  # a repair for the target onnx


@dataclass(frozen=True)
class Observation:
    """A problem that a trial showed, and the tables did not foresee."""

    problem: Problem
    suspects: Sequence[tuple[ir.Node, ...]] = ()  # in the result: each one node, or a node and its reader
    way_around: str | None = None
    is_tentative: bool = False  # two implementations disagree, and a third has yet to say which is right
    must_be_settled: bool = False  # if none does, that keeps the target from being met


@dataclass(frozen=True)
class Evidence:
    verification: Verification
    observations: Sequence[Observation] = ()
    reproducer: Mapping[str, bytes] = field(default_factory=dict)  # by file name, if one was asked for
    rests_on_a_suspect: bool = False  # the reference is a release that is thought to miscompute the original

"""What verification is given, and what it hands back."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import onnx_ir as ir

from onnxfix import files
from onnxfix.findings import Premise
from onnxfix.graph.narrowing import Narrowing
from onnxfix.legality import Problem, Release, Target
from onnxfix.legality.float16 import WideTensor
from onnxfix.runtimes.install.tools import Deadline
from onnxfix.runtimes.runner import Feed, Runner
from onnxfix.verification.claims import Verification

if TYPE_CHECKING:
    from onnxfix.verification.compare.comparer import Comparison


@dataclass(frozen=True, kw_only=True)
class Request:
    original: files.Source
    result: files.Source
    target: Target
    problems_before: Collection[Problem] = ()  # what the tables know of each model, on any runtime
    problems_after: Collection[Problem] = ()
    authors: Mapping[str, str] = field(default_factory=dict)  # value name -> the pass that rewrote its producer
    premises: Sequence[Premise] = ()
    is_lossy: bool = False  # the result may compute in narrower types than the original
    converts_to_float16: bool = False
    is_repair: bool = False  # whether the caller repairs again with the evidence
    deadline: Deadline = field(default_factory=lambda: Deadline(math.inf))  # after which no fault is located
    may_probe: bool = False  # whether the caller probes a runtime that fails, so that no fault need be located there
    frozen_shapes: Mapping[str, int | Sequence[int]] = field(default_factory=dict)  # the only sizes to test
    narrowing: Narrowing = field(default_factory=Narrowing)
    read_reference: Callable[[files.ModelLike], files.Source] = files.read
    in_standard_operators: Callable[[Path], ir.Model | None] = lambda path: None  # a repair for the target onnx


@dataclass(frozen=True)
class Observation:
    """A problem that a run showed, and the tables did not predict."""

    problem: Problem
    suspects: Sequence[tuple[ir.Node, ...]] = ()  # in the result: each is one node, or a node and its reader
    workaround: str | None = None
    is_dispute: bool = False  # two implementations disagree, and another form of the node has to say which is right
    advice: str | None = None  # what the user can do, where no experiment can help
    where: str = ""  # the node, if there are no suspects to try in other forms


class Unexplained(NamedTuple):
    """A runtime that is probed, and has not been asked yet why the result does not meet it."""

    runner: Runner
    feed: Feed
    oracle: Runner | None


@dataclass(frozen=True)
class Evidence:
    verification: Verification
    observations: Sequence[Observation] = ()
    failed_in: frozenset[Release] = frozenset()  # where the result was seen to fail or to be wrong
    was_compared: bool = False  # the result's outputs matched a reference somewhere
    reproducer: Mapping[str, bytes] = field(default_factory=dict)  # by file name, if one was asked for
    upholds_original: bool = False  # a release that is thought to miscompute the original gave the same outputs
    wide_tensors: tuple[WideTensor, ...] = ()  # if any, nothing else was tried: repair again with these in float32
    to_probe: Sequence[Unexplained] = ()
    met: frozenset[Release] = frozenset()  # the probed releases in which the whole result was seen to work
    unmet: Mapping[Release, "Comparison"] = field(default_factory=dict)  # the probed releases in which it did not

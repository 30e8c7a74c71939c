"""The placement problems of a whole graph: what is copied between host and device, in each runtime."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import onnx_ir as ir

from onnxfix.graph import label, op_name, origin
from onnxfix.legality.check import Located
from onnxfix.legality.forecast import Copy, Forecast, Survivor
from onnxfix.legality.kinds import CONTROL_FLOW, COPY, MISPLACED
from onnxfix.legality.problems import Effect, Problem
from onnxfix.legality.validity import signature_of
from onnxfix.runtimes import Release
from onnxfix.runtimes.registry import RUNTIMES
from onnxfix.runtimes.runtime import Traffic, TrafficRules
from onnxfix.signatures import Signature

_CAST_OPSET = 13


class Crossing(NamedTuple):
    problem: Problem
    where: str
    subject: Copy | ir.Node | ir.Value


@dataclass(frozen=True)
class Layout:
    """A model's placement in a group of releases of one runtime, all of which place it the same way."""

    graph: ir.Graph
    releases: frozenset[Release]
    forecast: Forecast
    stranded: frozenset[ir.Node]  # reported on their own, so the copies around them are not
    stays_on_device: Callable[[Signature], bool]

    @property
    def rules(self) -> TrafficRules:
        return RUNTIMES[min(self.releases).runtime].traffic

    @cached_property
    def crossings(self) -> list[Crossing]:
        return list(self._crossings())

    def _crossings(self) -> Iterator[Crossing]:
        for step in self.forecast.misplaced:
            message = f"{op_name(step.owner)} is moved to the CPU, since it reads only inputs and sizes"
            problem = Problem(MISPLACED, message, Effect.STRANDED, self.releases, "Force fallback to CPU execution")
            yield Crossing(problem, label(step.owner), step.owner)
        explained = self.stranded | {step.owner for step in self.forecast.misplaced}
        for copy in self.forecast.copies:
            way = _direction(copy)
            if way not in self.rules.expected and explained.isdisjoint(end.owner for end in copy.ends):
                message = f"a value is copied to the {'GPU' if copy.to_device else 'CPU'} in mid-graph"
                yield Crossing(self._problem(COPY, message, way), name_of(copy), copy)
        if Traffic.CONTROL_FLOW in self.rules.forbidden:
            for node in self.forecast.control_flow:
                message = f"{op_name(node)} is control flow, which cannot be captured"
                yield Crossing(self._problem(CONTROL_FLOW, message, Traffic.CONTROL_FLOW), label(node), node)
            for node in self.forecast.waiting:
                message = f"{op_name(node)} waits for the GPU to tell its size, which cannot be captured"
                problem = Problem(COPY, message, Effect.FAILS, self.releases, "not permitted when stream is capturing")
                yield Crossing(problem, label(node), node)
            for value in self.forecast.host_inputs:
                message = "an input is read on the CPU, so a replay keeps the value that was captured"
                yield Crossing(Problem(COPY, message, Effect.WRONG, self.releases), value.name or "", value)

    @property
    def weight(self) -> int:
        """The cost of this placement: the number of unexpected copies and forbidden control-flow nodes."""
        copies = sum(_direction(copy) not in self.rules.expected for copy in self.forecast.copies)
        return copies + sum(one.problem.kind == CONTROL_FLOW for one in self.crossings)

    @property
    def has_unwanted_traffic(self) -> bool:
        return any(map(_is_unwanted, self.crossings))

    def unwanted_uploads(self) -> Iterator[tuple[Survivor, int]]:
        """The nodes on the device, each with the slot that reads a value from the host."""
        for crossing in filter(_is_unwanted, self.crossings):
            if isinstance(copy := crossing.subject, Copy) and copy.to_device and copy.source:
                yield from copy.readers

    def forbidden_read_backs(self) -> list[Copy]:
        subjects = (crossing.subject for crossing in self.crossings if crossing.problem.effect)
        return [copy for copy in subjects if isinstance(copy, Copy) and not copy.to_device]

    def has_kernel(self, node: ir.Node) -> bool:
        return self.stays_on_device(signature_of(node, node.version or 1))

    def can_cast(self, source: ir.DataType = ir.DataType.FLOAT, result: ir.DataType = ir.DataType.FLOAT) -> bool:
        types = (source.name.lower(),), (result.name.lower(),)
        return self.stays_on_device(Signature("Cast", _CAST_OPSET, *types, (("to", "INT"),)))

    def _problem(self, kind: str, message: str, traffic: Traffic) -> Problem:
        if traffic not in self.rules.forbidden:
            return Problem(kind, message, Effect.HINT, self.releases)
        refusal = self.rules.refusal
        return Problem(kind, message, Effect.FAILS if refusal else Effect.STRANDED, self.releases, refusal)


def _direction(copy: Copy) -> Traffic:
    return Traffic.UPLOAD if copy.to_device else Traffic.READ_BACK


def _is_unwanted(crossing: Crossing) -> bool:
    """Whether to remove the crossing. A copy that the runtime tolerates stays, unless a repair caused it."""
    copy = crossing.subject
    return bool(crossing.problem.effect) or (isinstance(copy, Copy) and any(origin(end.owner) for end in copy.ends))


def name_of(copy: Copy) -> str:
    is_inlined = copy.source is not None and copy.source.node is not copy.source.owner
    return label(copy.source.owner) if copy.source and is_inlined else copy.value.name or ""


def layouts(model: ir.Model, releases: frozenset[Release], found: Iterable[Located]) -> list[Layout]:
    """The predicted placements in these releases. `found` holds the problems of single nodes."""
    own = {name: frozenset(r for r in releases if r.runtime == name) for name, _ in sorted(releases)}
    return [layout for name, chosen in own.items() for layout in RUNTIMES[name].layouts(model, chosen, found)]

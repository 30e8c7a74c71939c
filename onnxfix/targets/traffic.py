"""Legality at the scale of the graph: what crosses between host and device, on each runtime."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import onnx_ir as ir

from onnxfix.graph import all_nodes, label, op_name, origin, stored_tensor, subgraphs
from onnxfix.tables import Kernel, Signature
from onnxfix.targets.legality import Located
from onnxfix.targets.ort.inlining import can_inline
from onnxfix.targets.ort.loading import Bodies, Loader, Survivor, hides_sizes
from onnxfix.targets.ort.placement import SIZED_ON_DEVICE, Copy, Forecast, forecast
from onnxfix.targets.problems import Effect, Problem, Runtime
from onnxfix.targets.provider import Provider, Traffic
from onnxfix.targets.providers import PROVIDERS
from onnxfix.targets.validity import signature_of

COPY, MISPLACED, CONTROL_FLOW = "copy", "on-cpu-by-choice", "control-flow"

_UNPINNED = Kernel(0, None, {})
_INLINED = Kernel(-1, None, {})

_BySignature = Mapping[Signature, list[ir.Node]]


class Crossing(NamedTuple):
    problem: Problem
    where: str
    subject: Copy | ir.Node | ir.Value


@dataclass(frozen=True)
class Layout:
    """A model's placement on those releases of one provider that place it alike."""

    graph: ir.Graph
    provider: Provider
    runtimes: frozenset[Runtime]
    forecast: Forecast
    stranded: frozenset[ir.Node]  # these are problems of their own, which explain the copies around them

    @cached_property
    def crossings(self) -> list[Crossing]:
        return list(self._crossings())

    def _crossings(self) -> Iterator[Crossing]:
        provider = self.provider
        for step in self.forecast.misplaced:
            message = f"{op_name(step.owner)} is moved to the CPU, since it reads only inputs and sizes"
            problem = Problem(MISPLACED, message, Effect.STRANDED, self.runtimes, "Force fallback to CPU execution")
            yield Crossing(problem, label(step.owner), step.owner)
        explained = self.stranded | {step.owner for step in self.forecast.misplaced}
        for copy in self.forecast.copies:
            way = _direction(copy)
            if way not in provider.expected and explained.isdisjoint(end.owner for end in copy.ends):
                message = f"a value is copied to the {'GPU' if copy.to_device else 'CPU'} in mid-graph"
                yield Crossing(self._problem(COPY, message, way), name_of(copy), copy)
        if Traffic.CONTROL_FLOW in provider.forbidden:
            for node in self.forecast.control_flow:
                message = f"{op_name(node)} is control flow, which cannot be captured"
                yield Crossing(self._problem(CONTROL_FLOW, message, Traffic.CONTROL_FLOW), label(node), node)
            for node in self.forecast.waiting:
                message = f"{op_name(node)} waits for the GPU to tell its size, which cannot be captured"
                problem = Problem(COPY, message, Effect.FAILS, self.runtimes, "not permitted when stream is capturing")
                yield Crossing(problem, label(node), node)
            for value in self.forecast.host_inputs:
                message = "an input is read on the CPU, so a replay keeps the value that was captured"
                yield Crossing(Problem(COPY, message, Effect.HINT, self.runtimes), value.name or "", value)

    @property
    def weight(self) -> int:
        """The copies, and whatever else the provider forbids."""
        copies = sum(_direction(copy) not in self.provider.expected for copy in self.forecast.copies)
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
        return _kernel(signature_of(node, node.version or 1), min(self.runtimes)) is not None

    def _problem(self, kind: str, message: str, traffic: Traffic) -> Problem:
        if traffic not in self.provider.forbidden:
            return Problem(kind, message, Effect.HINT, self.runtimes)
        refusal = self.provider.refusal
        return Problem(kind, message, Effect.FAILS if refusal else Effect.STRANDED, self.runtimes, refusal)


def _direction(copy: Copy) -> Traffic:
    return Traffic.UPLOAD if copy.to_device else Traffic.READ_BACK


def _is_unwanted(crossing: Crossing) -> bool:
    """A copy that the provider tolerates is left alone, unless a repair has brought it about."""
    copy = crossing.subject
    return bool(crossing.problem.effect) or (isinstance(copy, Copy) and any(origin(end.owner) for end in copy.ends))


def name_of(copy: Copy) -> str:
    is_inlined = copy.source is not None and copy.source.node is not copy.source.owner
    return label(copy.source.owner) if copy.source and is_inlined else copy.value.name or ""


def layouts(model: ir.Model, runtimes: frozenset[Runtime], found: Iterable[Located]) -> list[Layout]:
    """`found` holds the problems of single nodes. A model that is wholly on the device has no layout."""
    devices = sorted(runtime for runtime in runtimes if PROVIDERS[runtime.provider].fallback)
    if not devices:
        return []
    opset, nodes = model.opset_imports[""], defaultdict[Signature, list[ir.Node]](list)
    for node in all_nodes(model.graph):
        nodes[signature_of(node, node.version or opset)].append(node)
    stranded = defaultdict[Runtime, set[ir.Node]](set)
    for suspect, problem in found:
        if suspect is not None and problem.effect == Effect.STRANDED:
            for runtime in problem.runtimes & runtimes:
                stranded[runtime].add(suspect)

    alike = defaultdict[Hashable, list[Runtime]](list)
    for runtime in devices:
        kernels = [_kernel(signature, runtime) for signature in nodes]
        slots = tuple(k and (tuple(k.pinned_inputs), tuple(k.pinned_outputs)) for k in kernels)
        hidden = tuple(hides_sizes(signature.op, runtime) for signature in nodes)
        alike[runtime.provider, slots, hidden, frozenset(stranded[runtime]), _INLINED in kernels and runtime].append(
            runtime
        )
    placed = []
    with Bodies(opset) as bodies:
        for runtime, *others in alike.values():
            if (left := frozenset(stranded[runtime])) or _involves_host(nodes, runtime):
                provider, outlook = PROVIDERS[runtime.provider], _forecast(model.graph, runtime, nodes, left, bodies)
                placed.append(Layout(model.graph, provider, frozenset([runtime, *others]), outlook, left))
    return placed


@cache
def _kernel(signature: Signature, runtime: Runtime) -> Kernel | None:
    """None for a node that is left to the fallback. One that nothing can run is another problem, and costs no copy."""
    provider = PROVIDERS[runtime.provider]
    if kernel := provider.kernel(signature, runtime.release):
        return kernel
    if provider.fallback and provider.fallback.has_kernel(signature, runtime.release):
        return None
    return _INLINED if can_inline(signature.op, signature.opset) else _UNPINNED


def _involves_host(nodes: _BySignature, runtime: Runtime) -> bool:
    for signature, members in nodes.items():
        kernel = _kernel(signature, runtime)
        if kernel is None or kernel is _INLINED or kernel.pinned_outputs:
            return True
        if subgraphs(members[0]) or signature.op in SIZED_ON_DEVICE:
            return True
        pinned = (value for slot in kernel.pinned_inputs for node in members for value in node.inputs[slot : slot + 1])
        if any(value is not None and stored_tensor(value) is None for value in pinned):
            return True
    return False


def _forecast(
    graph: ir.Graph, runtime: Runtime, nodes: _BySignature, stranded: frozenset[ir.Node], bodies: Bodies
) -> Forecast:
    kernels = {node: kernel for key, members in nodes.items() for kernel in [_kernel(key, runtime)] for node in members}
    kernels |= {node: None for node in stranded if kernels[node] is not _INLINED}

    def kernel_of(node: ir.Node) -> Kernel | None:
        return kernels[node] if node in kernels else _kernel(signature_of(node, bodies.opset), runtime)

    loader = Loader(runtime, bodies, lambda node: kernel_of(node) is _INLINED)
    return forecast(graph, loader, kernel_of, spares_sizes=PROVIDERS[runtime.provider].spares_sizes)

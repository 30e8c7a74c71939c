"""Predicts a model's placement once for each group of releases that place it alike."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from functools import cache, partial

import onnx_ir as ir

from onnxfix.graph import all_nodes, stored_tensor, subgraphs
from onnxfix.legality import Effect, Release
from onnxfix.legality.check import Located
from onnxfix.legality.forecast import Forecast
from onnxfix.legality.placement import Layout
from onnxfix.legality.validity import signature_of
from onnxfix.runtimes.ort.function_bodies import can_inline
from onnxfix.runtimes.ort.loading import Bodies, Loader, hides_sizes
from onnxfix.runtimes.ort.partitioning import SIZED_ON_DEVICE, forecast
from onnxfix.runtimes.ort.tables import Kernel, table
from onnxfix.runtimes.registry import RUNTIMES
from onnxfix.signatures import Signature

_UNPINNED = Kernel(0, None, {})
_INLINED = Kernel(-1, None, {})

_BySignature = Mapping[Signature, list[ir.Node]]


def layouts(
    model: ir.Model, releases: frozenset[Release], found: Iterable[Located], *, spares_sizes: bool
) -> list[Layout]:
    """The layouts, given the single nodes' problems in `found`. A model that is wholly on the device has none."""
    opset, nodes = model.opset_imports[""], defaultdict[Signature, list[ir.Node]](list)
    for node in all_nodes(model.graph):
        nodes[signature_of(node, node.version or opset)].append(node)
    stranded = defaultdict[Release, set[ir.Node]](set)
    for suspect, problem in found:
        if suspect is not None and problem.effect == Effect.STRANDED:
            for release in problem.releases & releases:
                stranded[release].add(suspect)

    alike = defaultdict[Hashable, list[Release]](list)
    for release in sorted(releases):
        kernels = [_kernel(signature, release) for signature in nodes]
        slots = tuple(k and (tuple(k.pinned_inputs), tuple(k.pinned_outputs)) for k in kernels)
        hidden = tuple(hides_sizes(signature.op, release) for signature in nodes)
        alike[release.runtime, slots, hidden, frozenset(stranded[release]), _INLINED in kernels and release].append(
            release
        )
    placed = []
    with Bodies(opset) as bodies:
        for release, *others in alike.values():
            if (left := frozenset(stranded[release])) or _involves_host(nodes, release):
                outlook = _forecast(model.graph, release, nodes, left, bodies, spares_sizes)
                stays_on_device = partial(_stays_on_device, release=release)
                placed.append(Layout(model.graph, frozenset([release, *others]), outlook, left, stays_on_device))
    return placed


@cache
def _kernel(signature: Signature, release: Release) -> Kernel | None:
    """The node's kernel, or None if it runs on the fallback. A node that nothing can run counts as on the device."""
    runtime = RUNTIMES[release.runtime]
    if kernel := table(release.version).kernel(runtime.kernels, signature):
        return kernel
    if runtime.fallback and runtime.fallback.has_kernel(signature, release.version):
        return None
    return _INLINED if can_inline(signature.op, signature.opset) else _UNPINNED


def _stays_on_device(signature: Signature, release: Release) -> bool:
    return _kernel(signature, release) is not None


def _involves_host(nodes: _BySignature, release: Release) -> bool:
    for signature, members in nodes.items():
        kernel = _kernel(signature, release)
        if kernel is None or kernel is _INLINED or kernel.pinned_outputs:
            return True
        if subgraphs(members[0]) or signature.op in SIZED_ON_DEVICE:
            return True
        pinned = (value for slot in kernel.pinned_inputs for node in members for value in node.inputs[slot : slot + 1])
        if any(value is not None and stored_tensor(value) is None for value in pinned):
            return True
    return False


def _forecast(
    graph: ir.Graph,
    release: Release,
    nodes: _BySignature,
    stranded: frozenset[ir.Node],
    bodies: Bodies,
    spares_sizes: bool,
) -> Forecast:
    kernels = {node: kernel for key, members in nodes.items() for kernel in [_kernel(key, release)] for node in members}
    kernels |= {node: None for node in stranded if kernels[node] is not _INLINED}

    def kernel_of(node: ir.Node) -> Kernel | None:
        return kernels[node] if node in kernels else _kernel(signature_of(node, bodies.opset), release)

    loader = Loader(release, bodies, lambda node: kernel_of(node) is _INLINED)
    return forecast(graph, loader, kernel_of, spares_sizes=spares_sizes)

"""Gives each value a name of its own, since the IR cannot hold a graph that defines one name twice."""

import itertools
from collections import ChainMap, Counter

import onnx

from onnxfix.files import protos


def separate_duplicates(scopes: list[protos.Scope]) -> list[tuple[str, bool]]:
    """Rename redefinitions in place. Returns each such name, and whether a reader could have meant either value.

    A reader gets the nearest definition before it, and a graph output the last.
    """
    taken = {name for scope in scopes for name in _definitions(scope)}
    renamed = []
    for scope in scopes:
        if isinstance(scope, onnx.GraphProto):
            renamed += _drop_repeated_initializers(scope)
        repeated = [name for name, count in Counter(_definitions(scope)).items() if count > 1]
        if repeated:
            ambiguous = _rename(scope, set(repeated), taken)
            renamed += [(name, name in ambiguous) for name in repeated]
    return renamed


def _given(scope: protos.Scope) -> list[str]:
    if isinstance(scope, onnx.FunctionProto):
        return list(scope.input)
    return list(dict.fromkeys([info.name for info in scope.input] + [tensor.name for tensor in scope.initializer]))


def _definitions(scope: protos.Scope) -> list[str]:
    return [*_given(scope), *(name for node in scope.node for name in node.output if name)]


def _drop_repeated_initializers(graph: onnx.GraphProto) -> list[tuple[str, bool]]:
    """Of two initializers with one name, ONNX Runtime uses the last."""
    last = {tensor.name: position for position, tensor in enumerate(graph.initializer)}
    dropped = [position for position, tensor in enumerate(graph.initializer) if last[tensor.name] != position]
    found = [(graph.initializer[p].name, graph.initializer[p] != graph.initializer[last[graph.initializer[p].name]])
             for p in dropped]  # fmt: skip
    for position in reversed(dropped):
        del graph.initializer[position]
    return found


def _rename(scope: protos.Scope, repeated: set[str], taken: set[str]) -> set[str]:
    current = {name: name for name in _given(scope) if name in repeated}
    results = set(scope.output) if isinstance(scope, onnx.FunctionProto) else {info.name for info in scope.output}
    remaining = Counter(name for node in scope.node for name in node.output if name in repeated)
    ambiguous, unread = set(), set[str]()
    for node in scope.node:
        for name in _follow(node, ChainMap(current)) & repeated:
            if name not in current:  # read before any definition, so the order says nothing
                ambiguous.add(name)
            unread.discard(name)
        for position, name in enumerate(node.output):
            if name in repeated:
                remaining[name] -= 1
                is_given = name in _given(scope)
                if name in unread or (is_given and name in results):  # the earlier value may have been the one meant
                    ambiguous.add(name)
                fresh = (f"{name}_{n}" for n in itertools.count(1) if f"{name}_{n}" not in taken)
                current[name] = name if not remaining[name] and not is_given else next(fresh)
                node.output[position] = current[name]
                taken.add(current[name])
                unread.add(name)
    return ambiguous


def _follow(node: onnx.NodeProto, current: ChainMap[str, str]) -> set[str]:
    """Point a node and its subgraphs at the current definitions, and return the outer names that they read."""
    read = set(node.input)
    node.input[:] = [current.get(name, name) for name in node.input]
    for graph in protos.subgraphs(node):
        local = {name: name for name in _definitions(graph)}
        for inner in graph.node:
            read |= _follow(inner, current.new_child(local)) - local.keys()
        for info in graph.output:
            if info.name not in local:
                read.add(info.name)
                info.name = current.get(info.name, info.name)
    return read

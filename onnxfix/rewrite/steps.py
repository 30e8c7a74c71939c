"""Carries a node from the opset that it is written for to another, one operator version at a time."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache

import onnx_ir as ir

from onnxfix.errors import Unsupported
from onnxfix.graph import Builder, Draft, Outputs, attribute, op_name, schemas
from onnxfix.graph.nodes import release

Conversion = Callable[[Builder, ir.Node], Outputs | None]


@dataclass(frozen=True)
class Step:
    """How to cross the version of some operators that begins at opset `version`.

    `down` gets a node written for `version` and a builder for the opset before it; `up` the reverse. Either returns
    None if the node needs no change, and raises `Unsupported` if its meaning cannot be kept. Attributes that the
    older version lacks need no code: on the way down they are dropped at their default, and refused otherwise.
    """

    ops: str  # separated by spaces
    version: int
    down: Conversion | None = None
    up: Conversion | None = None


@cache
def changes_only_types(op: str, version: int) -> bool:
    """Whether a version has the text, parameters and attributes of the one before it."""

    def outline(schema: schemas.OpSchema | None) -> object:
        assert schema is not None
        parameters = [[(p.name, p.option) for p in group] for group in (schema.inputs, schema.outputs)]
        attributes = {n: (a.required, a.default_value, a.description.split()) for n, a in schema.attributes.items()}
        return parameters, attributes, (schema.doc or "").split(), schema.deprecated

    return outline(schemas.onnx_schema(op, version)) == outline(schemas.onnx_schema(op, version - 1))


class Steps:
    def __init__(self, steps: Iterable[Step]) -> None:
        self._steps = {(op, step.version): step for step in steps for op in step.ops.split()}

    def covers(self, op: str, version: int) -> bool:
        return (op, version) in self._steps or changes_only_types(op, version)

    def carry(self, node: ir.Node, opset: int) -> Draft | None:
        """The first rewrite on the node's way to `opset`; None if it means the same there as it stands."""
        op, start = op_name(node), node.version or opset
        if start == opset or node.domain or schemas.onnx_schema(op, start) is None:
            return None
        if max(start, opset) > schemas.NEWEST_OPSET:
            raise Unsupported(f"onnxfix knows no opset beyond {schemas.NEWEST_OPSET}")
        versions = schemas.versions(op)
        if opset < versions[0]:
            raise Unsupported(f"{op} does not exist before opset {versions[0]}")
        crossed = [newer for _, newer in itertools.pairwise(versions) if min(start, opset) < newer <= max(start, opset)]
        for version in crossed if start < opset else reversed(crossed):
            if draft := self._cross(node, version, upwards=start < opset):
                return draft
        return None

    def _cross(self, node: ir.Node, version: int, *, upwards: bool) -> Draft | None:
        name = op_name(node)
        if not self.covers(name, version):
            raise Unsupported(f"onnxfix has no step across {name} {version}")
        step = self._steps.get((name, version))
        op = Builder(version if upwards else version - 1)
        try:
            convert = step and (step.up if upwards else step.down)
            results = convert(op, node) if convert else None
            if results is None and not upwards:
                results = _without_new_attributes(op, node, version)
            return None if results is None else op.draft(node, results)
        finally:
            release(op.take())


def _without_new_attributes(op: Builder, node: ir.Node, version: int) -> Outputs | None:
    name, older = op_name(node), schemas.onnx_schema(op_name(node), version - 1)
    assert older is not None
    added = sorted(node.attributes.keys() - older.attributes.keys())
    for key in added:
        if attribute(node, key) != schemas.default(name, version, key):
            raise Unsupported(f"{name} has no {key}={attribute(node, key)} before opset {version}")
    if any(node.inputs[older.max_input :]):
        raise Unsupported(f"{name} has only {older.max_input} inputs before opset {version}")
    if added or len(node.inputs) > older.max_input:
        return op.like(node, **dict.fromkeys(added))
    return None

"""Converts a node from the opset that it is written for to another, one operator version at a time."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache

import onnx_ir as ir

from onnxfix import schemas
from onnxfix.errors import Unsupported
from onnxfix.graph import Builder, Draft, Outputs, attribute, op_name
from onnxfix.graph.nodes import detach

Conversion = Callable[[Builder, ir.Node], Outputs | None]

_IGNORED_ATTRIBUTES = ("consumed_inputs", "output_sequence")  # legacy attributes that never affected the result


@dataclass(frozen=True)
class Step:
    """The conversion of some operators across the change that they had at opset `version`.

    `down` gets a node written for `version` and a builder for the opset before it; `up` the reverse. Either returns
    None if the node needs no change, and raises `Unsupported` if its meaning cannot be kept. Attributes that the other
    version lacks need no code: they are dropped at their default, and refused otherwise.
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
        parameters = [[(p.option, p.description.split()) for p in group] for group in (schema.inputs, schema.outputs)]
        attributes = {
            name: (a.type, a.required, a.default_value, a.description.split()) for name, a in schema.attributes.items()
        }
        return parameters, attributes, (schema.doc or "").split(), schema.deprecated

    return outline(schemas.onnx_schema(op, version)) == outline(schemas.onnx_schema(op, version - 1))


class Steps:
    def __init__(self, steps: Iterable[Step]) -> None:
        self._steps = {(op, step.version): step for step in steps for op in step.ops.split()}

    def __iter__(self) -> Iterator[tuple[str, int]]:
        return iter(self._steps)

    def covers(self, op: str, version: int) -> bool:
        return (op, version) in self._steps or changes_only_types(op, version)

    def understand(self, node: ir.Node) -> bool:
        """False for an operator version unknown to onnxfix or onnx, which passes would mistake for an older one."""
        if node.domain:
            return True
        opset = node.version or 1
        behind = (version for version in schemas.versions(node.op_type)[1:] if version <= opset)
        return opset <= schemas.NEWEST_OPSET and all(self.covers(node.op_type, version) for version in behind)

    def only_relabel(self, op: str, start: int, end: int) -> bool:
        """Whether no step between these opsets has conversion code, which could depend on the node's neighbours."""
        crossed = (self._steps.get((op, version)) for version in range(min(start, end) + 1, max(start, end) + 1))
        return not any(step and (step.up or step.down) for step in crossed)

    def keep_spelling(self, op: str, start: int, end: int) -> bool:
        """Whether a node is written in the same way at both opsets."""
        return self.only_relabel(op, start, end) and _schema_summary(op, start) == _schema_summary(op, end)

    def carry(self, node: ir.Node, opset: int) -> Draft | None:
        """The first conversion that the node needs on its way to `opset`, or None if it needs none."""
        op, start = op_name(node), node.version or opset
        if start == opset or node.domain or schemas.onnx_schema(op, start) is None:
            return None
        if max(start, opset) > schemas.NEWEST_OPSET:
            raise Unsupported(f"the installed onnx knows no opset beyond {schemas.NEWEST_OPSET}; try upgrading onnx")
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
        step, opset = self._steps.get((name, version)), version if upwards else version - 1
        convert, is_foreign = step and (step.up if upwards else step.down), _has_unknown_parts(node, opset)
        if not (convert or is_foreign):
            return None
        op = Builder(opset)
        try:
            results = convert(op, node) if convert else None
            if results is None and is_foreign:
                results = op.like(node)
            if results is None:
                return None
            draft = op.draft(node, results)
        finally:
            detach(op.take())
        try:
            for emitted in draft.nodes:
                if op_name(emitted) == name and emitted.version == op.opset:
                    _drop_unknown_parts(emitted, version)
        except Unsupported:
            detach(draft.nodes)
            raise
        return draft


@cache
def _schema_summary(op: str, opset: int) -> tuple[int, int, frozenset[str]]:
    """The maximum numbers of inputs and outputs, and the attribute names. onnx builds these anew at each access."""
    schema = schemas.onnx_schema(op, opset)
    assert schema is not None
    return schema.max_input, schema.max_output, frozenset(schema.attributes)


def _has_unknown_parts(node: ir.Node, opset: int) -> bool:
    most_inputs, most_outputs, _ = _schema_summary(op_name(node), opset)
    return len(node.inputs) > most_inputs or len(node.outputs) > most_outputs or bool(_unknown_attributes(node, opset))


def _unknown_attributes(node: ir.Node, opset: int) -> list[str]:
    known = _schema_summary(op_name(node), opset)[2]
    return sorted(key for key in node.attributes.data if key not in known and not key.startswith("__"))


def _drop_unknown_parts(node: ir.Node, version: int) -> None:
    """Remove the attributes that a converted node's new schema lacks. Refuses if one of them had an effect."""
    name, upwards = op_name(node), node.version == version
    most_inputs, most_outputs, _ = _schema_summary(name, node.version or version)
    where = f"from opset {version} on" if upwards else f"before opset {version}"
    for key in _unknown_attributes(node, node.version or version):
        if key not in _IGNORED_ATTRIBUTES and attribute(node, key) != schemas.default(name, version - upwards, key):
            raise Unsupported(f"{name} has no {key}={attribute(node, key)} {where}")
        del node.attributes[key]
    if len(node.inputs) > most_inputs:
        raise Unsupported(f"{name} has only {most_inputs} inputs {where}")
    if len(node.outputs) > most_outputs:
        raise Unsupported(f"{name} has only {most_outputs} outputs {where}")

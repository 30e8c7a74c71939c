"""Operator schemas, and the signature of a node that they are checked against.

Types are spelled as ONNX spells them, without `tensor(...)` around a plain tensor: `float`, `seq(tensor(int64))`.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

_SAME_TYPE_VARIADICS = frozenset(["Concat", "Einsum", "Max", "Mean", "Min", "SequenceConstruct", "Split", "Sum"])


class Signature(NamedTuple):
    """The parts of a node that select a schema or kernel. A type is None if unknown, and "" for an omitted value."""

    op: str
    opset: int
    inputs: tuple[str | None, ...]
    outputs: tuple[str | None, ...]
    attributes: tuple[tuple[str, str], ...]  # names and types

    @property
    def domain(self) -> str:
        return self.op.rpartition("::")[0]

    @property
    def op_type(self) -> str:
        return self.op.rpartition("::")[2]


def short_type(spelled: str) -> str:
    spelled = spelled.replace(" ", "")
    return spelled[7:-1] if spelled.startswith("tensor(") else spelled


class Parameter(NamedTuple):
    name: str
    type: str  # a constraint such as "T", a fixed type, or an attribute's type
    optional: bool
    variadic: bool


def parameter_at(parameters: Sequence[Parameter], position: int) -> Parameter:
    """The parameter for a position. The last parameter covers all later positions, as it may be variadic."""
    return parameters[min(position, len(parameters) - 1)]


@dataclass(frozen=True)
class Schema:
    since: int
    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]
    attributes: Mapping[str, Parameter]
    constraints: Mapping[str, frozenset[str]]

    def allowed(self, parameter: Parameter) -> frozenset[str]:
        return self.constraints.get(parameter.type) or frozenset([short_type(parameter.type)])

    def bind(self, inputs: Sequence[str | None], outputs: Sequence[str | None]) -> Iterator[tuple[Parameter, str]]:
        """Pair each known type with its parameter, inputs first."""
        for parameters, types in ((self.inputs, inputs), (self.outputs, outputs)):
            for position, type_name in enumerate(types):
                if type_name and parameters and (position < len(parameters) or parameters[-1].variadic):
                    yield parameter_at(parameters, position), type_name

    def violation(self, signature: Signature) -> str | None:
        """How a node breaks this schema, if it does."""
        for role, parameters, types in (
            ("input", self.inputs, signature.inputs),
            ("output", self.outputs, signature.outputs),
        ):
            if len(types) > len(parameters) and not (parameters and parameters[-1].variadic):  # omitted ones count too
                return f"has more than {len(parameters)} {role}s"
            if parameters and parameters[0].variadic and not types:
                return f"has no {role}s"
            for position, parameter in enumerate(parameters):
                if not (parameter.optional or parameter.variadic) and types[position : position + 1] in ((), ("",)):
                    return f"lacks its {role} {parameter.name}"
        given = {name: kind for name, kind in signature.attributes if not name.startswith("__")}
        for name, kind in given.items():
            if name not in self.attributes:
                return f"has no attribute {name} in version {self.since}"
            if kind != self.attributes[name].type and signature.op != "Constant":
                return f"has its attribute {name} as {kind}, not {self.attributes[name].type}"
        if missing := [name for name, formal in self.attributes.items() if not formal.optional and name not in given]:
            return f"lacks its attribute {missing[0]}"
        seen: dict[str, str] = {}
        for parameter, name in self.bind(signature.inputs, signature.outputs):
            if name not in self.allowed(parameter):
                return f"does not take {name} for {parameter.name} in version {self.since}"
            tied = not parameter.variadic or signature.op in _SAME_TYPE_VARIADICS
            if tied and seen.setdefault(parameter.type, name) != name:
                return f"binds its type {parameter.type} to both {seen[parameter.type]} and {name}"
        return None

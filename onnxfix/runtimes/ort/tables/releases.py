"""What each ONNX Runtime release knows: operator schemas, kernels, and its newest IR version and opsets."""

import json
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from onnxfix.runtimes.versions import Version
from onnxfix.signatures import Parameter, Schema, Signature

DATA = Path(__file__).with_name("data")


VERSIONS = tuple(sorted(Version.parse(path.stem) for path in DATA.glob("*.json")))


def versions_with(plugin: str) -> tuple[Version, ...]:
    """The versions that have a kernel table for this plugin provider, in the plugin's own data folder."""
    return tuple(version for version in VERSIONS if (DATA / plugin / f"{version}.json").exists())


class Kernel(NamedTuple):
    first: int
    last: int | None
    types: Mapping[str, frozenset[str]]
    pinned_inputs: Sequence[int] = ()  # the slots that stay in the host's memory
    pinned_outputs: Sequence[int] = ()

    def serves(self, since: int) -> bool:
        # An open-ended kernel serves only the schema version that it was written for (kernel_registry.cc).
        return self.first <= since <= (self.last or self.first)

    def takes(self, schema: Schema, signature: Signature) -> bool:
        """ONNX Runtime checks each constraint against the first argument that has its type string or name."""
        if not self.serves(schema.since):
            return False
        bound = list(schema.bind(signature.inputs, signature.outputs))
        for constraint, allowed in self.types.items():
            actual = next((name for parameter, name in bound if constraint in (parameter.type, parameter.name)), None)
            if actual is not None and actual not in allowed:
                return False
        return True


class Table:
    def __init__(self, content: dict[str, Any]) -> None:
        self.version: str = content["version"]
        self.newest_ir: int = content.get("ir", 0)
        self.newest_opsets: dict[str, int] = content.get("opsets", {})
        self._content = content
        self._type_sets = [frozenset(types.split()) for types in content["types"]]
        self._schemas: dict[tuple[str, int], Schema | None] = {}
        self._kernels: dict[tuple[str, str], list[Kernel]] = {}

    def knows(self, op: str) -> bool:
        return op in self._content["schemas"]

    def schema(self, op: str, opset: int) -> Schema | None:
        """The version of the operator that an opset means; None if there is none, or it is deprecated."""
        if (op, opset) not in self._schemas:
            versions = [entry for entry in self._content["schemas"].get(op, ()) if entry[0] <= opset]
            self._schemas[op, opset] = self._parse(*versions[-1]) if versions and len(versions[-1]) > 1 else None
        return self._schemas[op, opset]

    def operators(self, provider: str) -> list[str]:
        return list(self._content[provider])

    def kernels(self, provider: str, op: str) -> list[Kernel]:
        if provider not in self._content:
            return plugin_table(provider, Version.parse(self.version)).kernels(provider, op)
        if (provider, op) not in self._kernels:
            entries = self._content[provider].get(op, ())
            self._kernels[provider, op] = [
                Kernel(a, b, self._types(types), *pinned) for a, b, types, *pinned in entries
            ]
        return self._kernels[provider, op]

    def kernel(self, provider: str, signature: Signature) -> Kernel | None:
        schema = self.schema(signature.op, signature.opset)
        return next((k for k in self.kernels(provider, signature.op) if schema and k.takes(schema, signature)), None)

    def has_kernel(self, provider: str, signature: Signature) -> bool:
        return self.kernel(provider, signature) is not None

    def _types(self, indices: dict[str, int]) -> dict[str, frozenset[str]]:
        return {name: self._type_sets[index] for name, index in indices.items()}

    def _parse(self, since: int, inputs: str, outputs: str, attributes: str, types: dict[str, int]) -> Schema:
        by_name = {parameter.name: parameter for parameter in _parameters(attributes)}
        return Schema(since, _parameters(inputs), _parameters(outputs), by_name, self._types(types))


@cache
def _parameters(text: str) -> tuple[Parameter, ...]:
    pairs = (entry.rsplit(":", 1) for entry in text.split())
    return tuple(Parameter(name, kind.rstrip("?*"), kind.endswith("?"), kind.endswith("*")) for name, kind in pairs)


@cache
def table(version: Version) -> Table:
    return Table(json.loads((DATA / f"{version}.json").read_bytes()))


@cache
def plugin_table(provider: str, version: Version) -> Table:
    """A plugin provider's table, which holds only the plugin's version and kernels."""
    return Table(json.loads((DATA / provider / f"{version}.json").read_bytes()))


@cache
def newest_schema(op: str, opset: int) -> Schema | None:
    """The operator as the newest release that has it defines it."""
    return next((schema for version in reversed(VERSIONS) if (schema := table(version).schema(op, opset))), None)

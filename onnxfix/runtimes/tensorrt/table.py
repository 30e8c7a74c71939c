"""The operators, versions and types that TensorRT was seen to build. `measure` writes the data."""

import json
from functools import cache
from pathlib import Path
from typing import Any

from onnxfix.signatures import Signature

FILE = Path(__file__).with_name("rtx.json")
# TensorRT has no float64: its parser reads that as float32.
READ_AS = {"double": "float"}
# A single node may convert to or from these types. Regional quirks report the tensors that have them.
LACKING = dict.fromkeys(["int16", "uint16", "uint32", "uint64"], "int64")
_UNSIGNED_CODES = {"uint8": "int8", "uint4": "int4"}
_CONVERTS = {
    "Cast": LACKING,
    "Constant": LACKING,
    "QuantizeLinear": _UNSIGNED_CODES,
    "DequantizeLinear": _UNSIGNED_CODES,
}
CONTROL_FLOW = ("If", "Loop", "Scan")


@cache
def _content() -> dict[str, Any]:
    return dict(json.loads(FILE.read_bytes()))


def version() -> str:
    return str(_content()["version"])


def interface_types() -> frozenset[str]:
    """The types that an engine's inputs and outputs can have."""
    return frozenset([*_content()["interface"], *READ_AS])


def operators() -> list[str]:
    return list(_content()["operators"])


def needing_weights() -> list[str]:
    """The operators that have an input which must be a weight."""
    return [op for op, entries in _content()["operators"].items() if any(entry["weights"] for entry in entries)]


def weights(op: str, since: int) -> list[str]:
    """The names of the operator's inputs that must be weights."""
    return list(_entry(op, since).get("weights", ()))


def _entry(op: str, since: int) -> dict[str, Any]:
    return next((entry for entry in _content()["operators"].get(op, ()) if since in entry["versions"]), {})


@cache
def _bindings(op: str, since: int) -> list[dict[str, str]]:
    """Each way to bind the type constraints in which the operator builds."""
    entry = _entry(op, since)
    return [dict(zip(entry["constraints"].split(), row.split(), strict=True)) for row in entry.get("types", ())]


def accepts(signature: Signature) -> bool:
    from onnxfix import schemas

    schema = schemas.standard_schema(signature.op, signature.opset)
    if schema is None:
        return False
    alike = READ_AS | _CONVERTS.get(signature.op, {})
    bound = [(formal.type, alike.get(name, name)) for formal, name in schema.bind(signature.inputs, signature.outputs)]
    if signature.op == "Constant":  # a weight, which is judged where it is read
        return interface_types().issuperset(name for _, name in bound)
    if signature.op in CONTROL_FLOW and not interface_types().issuperset(name for _, name in bound):
        return False
    return any(all(row.get(key, name) == name for key, name in bound) for row in _bindings(signature.op, schema.since))

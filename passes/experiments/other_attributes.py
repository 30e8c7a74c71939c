"""Rewrites that spell a node's default attributes out, or leave them out."""

from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

from onnxfix import schemas
from onnxfix.graph import Builder, Outputs, attribute, dims, op_name, subgraphs
from onnxfix.legality.kinds import OBSERVED, UNSUPPORTED
from onnxfix.rewrite import rewrites
from onnxfix.rewrite.pass_forms import ANY_OP, goes_first


@goes_first
@rewrites(ANY_OP, only_for=UNSUPPORTED)
def respell_defaults(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Leave out the attributes that have their default value, or spell out those that are left at it.

    Some importers refuse an attribute that they do not know, whatever its value. Others have wrong defaults.
    """
    name = op_name(node)
    schema = None if subgraphs(node) else schemas.onnx_schema(name, node.version or op.opset)
    defaults = (
        {key: schemas.default(name, node.version or op.opset, key) for key in schema.attributes} if schema else {}
    )
    defaults = {key: value for key, value in defaults.items() if value is not None}
    if idle := [key for key, value in defaults.items() if attribute(node, key) == value]:
        yield op.like(node, **dict.fromkeys(idle))
    missing: dict[str, Any] = {key: value for key, value in defaults.items() if key not in node.attributes}
    weights = dims(node.inputs[1]) if name in ("Conv", "ConvTranspose") else None
    if weights and "kernel_shape" not in node.attributes and all(isinstance(size, int) for size in weights):
        missing["kernel_shape"] = list(weights[2:])
    if missing:
        yield op.like(node, **missing)
        first = schemas.onnx_schema(name, schemas.versions(name)[0])
        if first and missing.keys() - first.attributes.keys() and (old := missing.keys() & first.attributes.keys()):
            yield op.like(node, **{key: missing[key] for key in sorted(old)})


@rewrites("StringNormalizer", only_for=OBSERVED)
def use_built_in_locale(op: Builder, node: ir.Node) -> Iterator[Outputs]:
    """Use the locale C.UTF-8, which changes case as en_US.UTF-8 does.

    ONNX Runtime asks for en_US.UTF-8 by default, and most container images lack that.
    """
    if attribute(node, "locale", "") in ("", "en_US", "en_US.UTF-8"):
        op.caveat("Windows has no such locale, so deploy the original there")
        yield op.like(node, locale="C.UTF-8")

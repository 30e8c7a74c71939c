"""Repairs missing opset imports, and nodes that are written for another opset than the model imports."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial

import onnx_ir as ir

from onnxfix import schemas
from onnxfix.graph import all_nodes, attribute, label, op_name, rank
from onnxfix.graph.nodes import model_graphs
from onnxfix.graph.vendor_schemas import newest_schema
from onnxfix.legality import Effect, Problem, Trait, releases_without, validity
from onnxfix.rewrite import Context, Defect, repairs

GUESSED_IMPORTS = "onnxfix.guessed_imports"  # set[str] on the model: assumed for the diagnosis, not to be written

# The opsets at which an operator changed its meaning while the same node stayed valid.
_SILENT_CHANGES = {"Softmax": 13, "LogSoftmax": 13, "Hardmax": 13, "RoiAlign": 16, "DFT": 20, "GroupNormalization": 21}
_OLDEST_GUESS = 7
_PREFERRED = {"": 17, "ai.onnx.ml": 3}  # every known release loads these


@repairs
def add_missing_imports(context: Context) -> Iterator[Defect]:
    """Import the operator set that the nodes use, at a version in which they are valid.

    If the same node is valid in several versions with different meanings, as Softmax is before and after opset 13, the
    choice is a guess and needs `--allow-lossy`.
    """
    model = context.model
    by_domain: dict[str, list[ir.Node]] = defaultdict(list)
    for node in (node for graph in model_graphs(model) for node in graph):
        if node.domain not in model.opset_imports:
            by_domain[node.domain].append(node)
    used_by_main = {node.domain for node in all_nodes(model.graph)} if by_domain else set()
    had_imports = bool(model.opset_imports)
    for domain, nodes in by_domain.items():
        stated = [f.opset_imports[domain] for f in model.functions.values() if domain in f.opset_imports]
        if stated and domain not in used_by_main:
            if not domain:
                model.opset_imports[""] = max(stated)
            continue
        fitting = stated or _fitting_opsets(nodes) or [_PREFERRED.get(domain, 1)]
        version = min(fitting, key=lambda opset: abs(opset - _PREFERRED.get(domain, 1)))
        model.opset_imports[domain] = version  # for every target, since no node can be checked without an import
        loss, guessed = _ambiguity(nodes, min(fitting), max(fitting)), model.meta.setdefault(GUESSED_IMPORTS, set())
        if loss:
            guessed.add(domain)
        yield Defect(
            _missing_import(nodes[0], had_imports),
            label(nodes[0]),
            mend=partial(guessed.discard, domain),
            loss=loss,
            description=f"Imported {domain or 'the default domain'} at version {version}.",
        )
    for function in model.functions.values():
        yield from _function_imports(function, model)


@repairs
def respell_for_opset(context: Context) -> Iterator[Defect]:
    """Read the node as the opset that it is spelled for, and convert it.

    This happens when a model's opset is changed by editing the import, or nodes are pasted in from another model. If
    the model also has an operator that changed its meaning in between, the repair needs `--allow-lossy`.
    """
    imported = context.editor.opset
    nodes = [node for node in all_nodes(context.model.graph) if not node.domain and node.version == imported]
    ambiguous = [node for node in nodes if node.op_type in _SILENT_CHANGES]
    ambiguities: dict[int, str | None] = {}
    for node in nodes:
        if _is_valid_at(node, imported) or not (fitting := _fitting_opsets([node], oldest=1)):
            continue
        opset = min(fitting, key=lambda candidate: abs(candidate - imported))
        if opset not in ambiguities:
            ambiguities[opset] = _ambiguity(ambiguous, *sorted((opset, imported)))
        message = f"{node.op_type} is written for opset {opset}, but the model imports {imported}"
        problem = Problem("wrong-opset", message, error="This is an invalid model")
        yield Defect(problem, label(node), partial(setattr, node, "version", opset), loss=ambiguities[opset])


def _missing_import(node: ir.Node, had_imports: bool) -> Problem:
    message = f"the model does not import {node.domain or 'the default domain'}"
    if not had_imports:
        return Problem("wrong-opset", message, error="Missing opset in the model")
    if not node.domain:
        return Problem("wrong-opset", f"{message}, so each release assumes its newest opset", Effect.WRONG)
    if validity.is_custom(node):
        return Problem("wrong-opset", message, error=f"No opset import for domain '{node.domain}'")
    return Problem("wrong-opset", message, releases=releases_without(Trait.IMPORTS_OWN_DOMAINS))


def _function_imports(function: ir.Function, model: ir.Model) -> Iterator[Defect]:
    by_domain: dict[str, list[ir.Node]] = defaultdict(list)
    for node in all_nodes(function):
        by_domain[node.domain].append(node)
    for domain, nodes in by_domain.items():
        own = function.opset_imports.get(domain)
        version = model.opset_imports.get(domain, own or 1)
        mend = partial(function.opset_imports.update, {domain: version})
        description = "Gave the function the model's import, by which ONNX Runtime reads it."
        if own is None:
            message = f"a function does not import {domain or 'the default domain'}"
            problem = Problem("wrong-opset", message, error="No opset registered for domain")
            yield Defect(problem, function.name, mend, description=description)
        elif any(schemas.since(op, own) != schemas.since(op, version) for op in set(map(op_name, nodes))):
            if not domain and not all(_is_valid_at(node, version) for node in nodes):
                continue  # the function is valid only in its own opset, which `function_opsets` handles
            message = f"a function imports version {own}, and the model {version}"
            problem = Problem("wrong-opset", message, releases=releases_without(Trait.FORGIVES_THE_FILE))
            loss = _ambiguity(nodes, *sorted((own, version)))
            yield Defect(problem, function.name, mend, loss=loss, description=description)


def _fitting_opsets(nodes: Iterable[ir.Node], oldest: int = _OLDEST_GUESS) -> list[int]:
    """The versions of their domain in which all these nodes are valid as they stand."""
    standard = [node for node in nodes if schemas.versions(op_name(node))]
    if not standard:
        return []
    opsets = range(1 if standard[0].domain else oldest, schemas.NEWEST_OPSET + 1)
    return [
        opset
        for opset in opsets
        if all(schemas.standard_schema(op_name(node), opset) and _is_valid_at(node, opset) for node in standard)
    ]


def _is_valid_at(node: ir.Node, opset: int) -> bool:
    op, written_for = op_name(node), node.version
    if not (schemas.standard_schema(op, opset) or newest_schema(op, opset)):
        return False
    node.version = opset
    reason = validity.malformation(node)
    node.version = written_for
    if reason:
        return False
    match op:  # rules that the schemas do not express
        case "GridSample":
            mode = attribute(node, "mode", "nearest")
            return mode in (("nearest", "linear", "cubic") if opset >= 20 else ("nearest", "bilinear", "bicubic"))
        case "Split":
            return opset < 18 or "num_outputs" in node.attributes or any(node.inputs[1:])
        case "Resize":
            return opset < 11 or len(node.inputs) > 2
    return True


def _ambiguity(nodes: Iterable[ir.Node], older: int, newer: int) -> str | None:
    """A message if one of the nodes has different meanings in the two opsets, or else None."""
    for node in nodes:
        changed = _SILENT_CHANGES.get(op_name(node), 0)
        if older < changed <= newer and not _means_the_same(node):
            return f"{node.op_type} changed its meaning at opset {changed}, and the model could mean either"
    return None


def _means_the_same(node: ir.Node) -> bool:
    if node.op_type == "RoiAlign":
        return "coordinate_transformation_mode" in node.attributes
    if node.op_type.endswith("max") and node.inputs:
        last = (rank(node.inputs[0]) or 0) - 1
        return attribute(node, "axis", 1 if last == 1 else None) in (-1, last)
    return False

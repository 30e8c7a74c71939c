"""Runs a user's onnxscript `RewriteRule` as a pass, with onnxfix's editor in place of onnxscript's driver."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import onnx_ir as ir

from onnxfix.errors import OnnxfixError, Unsupported
from onnxfix.graph import Builder, Editor, all_nodes, dims, is_used, label, stored_tensor, type_name
from onnxfix.graph.nodes import detach
from onnxfix.legality import Effect, Problem, check
from onnxfix.rewrite.pass_forms import Context, Defect, ModelPass, Pass, written_anew


def is_rule(given: object) -> bool:
    """Whether this is an onnxscript rule or rule set. It goes by class name, so onnxscript need not be installed."""
    is_onnxscripts = type(given).__module__.startswith("onnxscript.")
    return is_onnxscripts and type(given).__name__ in ("RewriteRule", "RewriteRuleSet")


def as_passes(given: Any) -> list[Pass | ModelPass]:
    if isinstance(given, Pass | ModelPass):
        return [given]
    if hasattr(given, "rules"):  # a RewriteRuleSet
        return [found for rule in given.rules for found in as_passes(rule)]
    if not hasattr(given, "try_rewrite"):
        raise OnnxfixError(f"a pass is an onnxfix.Pass or an onnxscript RewriteRule, not {type(given).__name__}")
    if given.as_function:
        raise OnnxfixError("a RewriteRule with as_function=True is not supported")
    name = given.name or "rewrite-rule"
    return [ModelPass(name, f"Applied the rule {name}.", partial(_matches, given, name))]


def _matches(rule: Any, name: str, context: Context) -> Iterator[Defect]:
    """One sweep over the nodes that exist, so that a rule that matches its own output cannot loop."""
    nodes, hint = list(all_nodes(context.model.graph)), Problem("user-rule", f"the rule {name} matches", Effect.HINT)
    for node in nodes:
        if node.op_type == "Constant":  # onnxscript's patterns read constants from `const_value`
            node.outputs[0].const_value = stored_tensor(node.outputs[0])
    if rule.graph_pre_visitor:
        rule.graph_pre_visitor()
    for node in nodes:
        if node.graph is not None and (delta := rule.try_rewrite(context.model, node.graph, node)):
            opset = context.editor.opset
            cured = (p for matched in delta.match.nodes for p in check.problems(matched, opset, context.target))
            first, *others = [*filter(context.target.minds, cured)] or [hint]
            yield Defect(first, label(node), mend=partial(_apply, context.editor, delta, node))
            if node.graph is None:
                yield from (Defect(problem, label(node), mend=written_anew) for problem in others)
            else:
                detach(new for new in delta.new_nodes if new.graph is None)
    if rule.graph_post_visitor:
        rule.graph_post_visitor()


def _apply(editor: Editor, delta: Any, root: ir.Node) -> None:
    op = Builder(editor.opset)
    op.adopt(list(delta.new_nodes))
    for old, new in zip(delta.match.outputs, delta.new_outputs, strict=True):
        if flaw := _mismatch(old, new):
            raise Unsupported(f"the rule {flaw}")
    results = [op.Identity(value) for value in delta.new_outputs]  # fresh values, to take over the old names
    graph = root.graph
    assert graph is not None
    editor.insert(op.take(), before=root)
    for old, new in zip(delta.match.outputs, results, strict=True):
        editor.redirect(old, new)
    editor.remove(dict.fromkeys(value.producer() for value in delta.match.outputs if _is_unused(value.producer())))
    if len(results) > 1:  # a reader of another output may stand before the root
        graph.sort()


def _mismatch(old: ir.Value, new: ir.Value) -> str | None:
    if None not in (type_name(old), type_name(new)) and type_name(old) != type_name(new):
        return f"gives {type_name(new)} for {type_name(old)}"
    before, after = dims(old), dims(new)
    if before is None or after is None:
        return None
    differs = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in zip(before, after, strict=False))
    return f"gives the shape {list(after)} for {list(before)}" if differs or len(before) != len(after) else None


def _is_unused(node: ir.Node) -> bool:
    return not any(map(is_used, node.outputs))

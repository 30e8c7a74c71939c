"""Removes the pairs of Transposes that are left between rewritten channels-last operators."""

from onnxfix.graph import attribute, op_name, origin
from onnxfix.rewrite import Context, tidies


@tidies
def cancel_transposes(context: Context) -> None:
    """Remove a Transpose that undoes the one before it, where a rewrite wrote either.

    Neighbouring channels-last nodes are each rewritten between Transposes of their own, and every pair that stayed
    would move a whole tensor twice.
    """
    for node in context.editor.nodes("Transpose"):
        first = node.inputs[0].producer() if node.inputs and node.inputs[0] else None
        if first is None or op_name(first) != "Transpose" or not (origin(first) or origin(node)):
            continue
        first_perm, second_perm = attribute(first, "perm"), attribute(node, "perm")
        is_inverse = first_perm and second_perm == sorted(range(len(first_perm)), key=first_perm.__getitem__)
        if is_inverse and first.inputs[0] is not None:
            context.editor.bypass(node, first.inputs[0])

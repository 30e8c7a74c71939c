"""The Transposes that neighbouring channels-last operators leave back to back."""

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
        there, back = attribute(first, "perm"), attribute(node, "perm")
        if there and back == sorted(range(len(there)), key=there.__getitem__) and first.inputs[0] is not None:
            context.editor.bypass(node, first.inputs[0])

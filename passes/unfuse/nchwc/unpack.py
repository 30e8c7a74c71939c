"""The pass that replaces NCHWc operators, which ONNX Runtime's CPU optimizer writes at its highest level."""

from collections.abc import Hashable, Iterator
from functools import partial

import onnx_ir as ir

from onnxfix.findings import Premise
from onnxfix.graph import Builder, Editor, all_nodes, attribute, attributes, inputs, label, need_constant, op_name
from onnxfix.graph.nodes import detach
from onnxfix.legality import Effect, Problem
from onnxfix.passes.unfuse.conv import activate
from onnxfix.passes.unfuse.nchwc.block_size import choose_layout
from onnxfix.passes.unfuse.nchwc.blocked_tensors import DOMAIN, Layout, entering_channels
from onnxfix.rewrite import Context, Defect, Unsupported, repairs

_BLOCKED = Problem("nchwc", "the weights are packed for one kind of CPU (NCHWc), and are wrong on others", Effect.WRONG)
_OLDEST_OPSET = 14  # the first opset that has every fused activation
_DILATED_AVERAGE_SINCE = 19


@repairs
def unpack_nchwc(context: Context) -> Iterator[Defect]:
    """Unpack the blocked layout to plain Conv, pools and Resize, and trim the padding channels.

    The block size is 8 with AVX2 and 16 with AVX-512 or on ARM. A file packed for one runs on the other without an
    error, and gives wrong answers. onnxfix takes the size from the file's structure, else from `--block-size`, else
    from the trained weights. Either the whole layout is unpacked, or none of it.
    """
    first = next((node for node in all_nodes(context.model.graph) if node.domain == DOMAIN), None)
    if first is None:
        return
    try:
        layout, evidence = choose_layout(context.model.graph, context.options.block_size)
    except Unsupported as refusal:
        yield Defect(_BLOCKED, label(first), reason=str(refusal), premise=Premise("its NCHWc block size is unknown"))
        return
    size = f"block size {layout.block}, {evidence}" if evidence else "it holds no packed weights"
    yield Defect(
        _BLOCKED,
        label(first),
        mend=partial(_unpack, context.editor, layout),
        description=f"Unpacked the blocked layout to plain operators ({size}).",
        premise=_packed_for(layout.block) if evidence else None,
    )


def _packed_for(block: int) -> Premise:
    """The premise that this CPU's block size is `block`. The probe reads it from how ReorderInput pads the channels."""
    probe = f"""<ir_version: 8, opset_import: ["": 15, "{DOMAIN}": 1]>
    probe () => (bool[1] fits) <float[1, 4, 1, 1] x = {{1, 1, 1, 1}}, int64[1] size = {{{block}}}> {{
        blocked = {DOMAIN}.ReorderInput(x)
        channels = Shape<start = 1, end = 2>(blocked)
        fits = Equal(channels, size)
    }}"""
    return Premise(f"its NCHWc block size is {block}, and this CPU's is not", probe)


def _unpack(editor: Editor, layout: Layout) -> None:
    op = Builder(max(editor.opset, _OLDEST_OPSET))
    translator = _Translator(op, layout)
    replacements: dict[ir.Node, list[ir.Node]] = {}
    try:
        for node in layout.nodes:
            translator.translate(node)
            replacements[node] = op.take()
    except Unsupported:
        detach([*op.take(), *(new for nodes in replacements.values() for new in nodes)])
        raise
    for node, nodes in replacements.items():
        editor.insert(nodes, before=node)
    # Only the tensors that were plain all along keep their names, since verification compares tensors by name.
    for node in layout.nodes:
        if node.outputs[0] not in layout.channels:
            editor.redirect(node.outputs[0], translator.plain[node.outputs[0]])
    editor.remove(layout.nodes)


class _Translator:
    """Emits the NCHW equivalent of each node that reads or writes a blocked tensor."""

    def __init__(self, op: Builder, layout: Layout) -> None:
        self.op, self.layout = op, layout
        self.plain: dict[ir.Value, ir.Value] = {}
        self._weights: dict[Hashable, ir.Value] = {}

    def translate(self, node: ir.Node) -> None:
        op, operands = self.op, [value and self.plain.get(value, value) for value in node.inputs]
        x = operands[0]
        assert x is not None
        match node.op_type:
            case "ReorderInput":
                y = self._reorder_input(node, x)
            case "ReorderOutput":
                y = op.Transpose(x, perm=[0, 2, 3, 1]) if attribute(node, "channels_last") else op.Identity(x)
            case "Conv":
                y = self._convolution(node, x)
            case "Upsample":
                y = self._resize(node, x)
            case "Reshape":
                y = x
            case _ if node.domain == DOMAIN:
                y = self._pool(node, x)
            case _:
                y = op.emit(op_name(node), operands, attributes(node), version=node.version)[0]
        self.plain[node.outputs[0]] = y

    def _reorder_input(self, node: ir.Node, x: ir.Value) -> ir.Value:
        if attribute(node, "channels_last"):
            x = self.op.Transpose(x, perm=[0, 3, 1, 2])
        channels = self.layout.channels[node.outputs[0]].root
        if channels.count != channels.padded and not (channels.stated or entering_channels(node)):
            # The last channels have zero weights, so they may be padding or real but unused. Slice handles both.
            x = self.op.Slice(x, [0], [channels.count or 0], [1])
        return x

    def _convolution(self, node: ir.Node, x: ir.Value) -> ir.Value:
        op, packed = self.op, self.layout.filters[node]
        source, _, bias, residual = inputs(node, 4)
        groups, outputs = attribute(node, "group", 1), self.layout.channels[node.outputs[0]].count
        channels = self.layout.channels[source].count if packed.blocks_inputs and groups == 1 else None
        if groups > 1 and not packed.blocks_inputs:
            groups = outputs
        key = node.graph, packed, outputs, channels
        if key not in self._weights:
            self._weights[key] = op.const(packed.unpacked()[:outputs, :channels])
        if bias is not None and len(padded := need_constant(bias, "bias")) != outputs:
            bias = padded[:outputs]
        kept = attributes(node, "activation", "activation_params", "group")
        y = op.Conv(x, self._weights[key], bias, group=groups, **kept)
        if residual is not None:
            y = op.Add(y, self.plain[residual])
        return activate(op, y, attribute(node, "activation"), attribute(node, "activation_params", ()))

    def _pool(self, node: ir.Node, x: ir.Value) -> ir.Value:
        is_dilated = any(step != 1 for step in attribute(node, "dilations", ()))
        kept = attributes(node) if is_dilated else attributes(node, "dilations")
        oldest = _DILATED_AVERAGE_SINCE if is_dilated and node.op_type == "AveragePool" else 1
        return self.op.emit(node.op_type, [x], kept, version=max(self.op.opset, oldest))[0]

    def _resize(self, node: ir.Node, x: ir.Value) -> ir.Value:
        mode, scales = attribute(node, "mode", "nearest"), attribute(node, "scales", [])
        coordinates = attribute(node, "coordinate_transformation_mode", "asymmetric")
        known = {"nearest": ["asymmetric"], "linear": ["asymmetric", "align_corners", "half_pixel"]}
        if coordinates not in known.get(mode, ()) or len(scales) != 4 or scales[:2] != [1, 1]:
            raise Unsupported(f"onnxfix does not know the upsampling of {label(node)}")
        rounding = "floor" if mode == "nearest" else None
        return self.op.Resize(
            x, None, scales, mode=mode, coordinate_transformation_mode=coordinates, nearest_mode=rounding
        )

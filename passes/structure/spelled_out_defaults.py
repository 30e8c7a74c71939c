"""Drops empty trailing inputs and outputs, and attributes at their default, where a release fails on them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxfix.graph import all_nodes, attribute, label, subgraphs
from onnxfix.graph.nodes import detach
from onnxfix.legality import Problem, Target, check
from onnxfix.rewrite import Context, Defect, repairs

# ONNX Runtime adds attributes to its own operators without a new version. With these values, a node means what it
# meant before the attribute existed. MoE and QMoE are left out, since the layout of their weights changed as well.
_NEUTRAL: dict[str, dict[str, tuple[object, ...]]] = {
    "Attention": {"rotary_embedding_dim": (0,)},
    "CausalConvWithState": {"channels_last": (0,), "dilation": (1,), "state_window": (0,)},
    "DecoderMaskedMultiHeadAttention": {"output_qk": (0,)},
    "GatherBlockQuantized": {"bits": (4,)},
    "GroupQueryAttention": {
        "causal": (1,),
        "do_rotary": (0,),
        "k_quant_type": ("NONE",),
        "kv_cache_bit_width": (0,),
        "local_window_size": (-1,),
        "qk_norm_epsilon": (float(np.float32(1e-6)),),
        "qk_output": (0,),
        "rotary_interleaved": (0,),
        "sliding_window_cache": (0,),
        "smooth_softmax": (-1, 0),
        "softcap": (0,),
        "v_quant_type": ("NONE",),
    },
    "LinearAttention": {"state_window": (0,)},
    "MatMulBnb4": {"training_mode": (0,), "transB": (1,)},
    "MatMulNBits": {"accuracy_level": (0,), "weight_prepacked": (0,)},
    "MultiHeadAttention": {"unidirectional": (0,)},
    "RotaryEmbedding": {"is_packed_batching": (0,), "num_heads": (0,), "rotary_embedding_dim": (0,)},
}
_FORMERLY_REQUIRED = {"MatMulNBits": [ir.AttrInt64("bits", 4)]}


@dataclass(frozen=True)
class _Signature:
    """How many inputs and outputs a node lists, and with which attributes."""

    inputs: int
    outputs: int
    attributes: tuple[ir.Attr, ...]

    def apply(self, node: ir.Node) -> None:
        node.resize_inputs(self.inputs)
        node.resize_outputs(self.outputs)
        node.attributes.clear()
        node.attributes.update({found.name: found for found in self.attributes})


@repairs
def drop_spelled_out_defaults(context: Context) -> Iterator[Defect]:
    """Leave out trailing empty inputs and outputs, and attributes that have their default. The operator stays.

    Exporters write every input and attribute of the newest release, such as `""` for GroupQueryAttention's
    `head_sink`, and `softcap=0`. An older release refuses the node for that alone, though it could run it. Some
    kernels crash on a trailing `""`, such as LayerNormalization's, and Conv's on CUDA. MatMulNBits gets the `bits=4`
    that older releases require.
    """
    for node in list(all_nodes(context.model.graph)):
        if (minimal := _minimal_signature(node)) is not None:
            for problem in _cured_by(minimal, node, context.editor.opset, context.target):
                yield Defect(problem, label(node), partial(minimal.apply, node))


def _minimal_signature(node: ir.Node) -> _Signature | None:
    """The node's signature in the form that the most releases accept. None if the node already has that form."""
    own = node.op_type if node.domain == "com.microsoft" else ""
    if own not in _NEUTRAL and None not in node.inputs and all(value.name for value in node.outputs):
        return None
    neutral = _NEUTRAL.get(own, {})
    kept = [found for name, found in node.attributes.items() if attribute(node, name) not in neutral.get(name, ())]
    added = [found for found in _FORMERLY_REQUIRED.get(own, ()) if found.name not in node.attributes]
    inputs = max((count for count, value in enumerate(node.inputs, 1) if value is not None), default=0)
    outputs = max((count for count, value in enumerate(node.outputs, 1) if value.name != ""), default=0)
    is_minimal = (inputs, outputs, len(kept)) == (
        len(node.inputs),
        len(node.outputs),
        len(node.attributes),
    ) and not added
    # Nodes with subgraphs are left alone, since a Loop must list its condition input even if it is empty.
    return None if is_minimal or not outputs or subgraphs(node) else _Signature(inputs, outputs, (*kept, *added))


def _cured_by(minimal: _Signature, node: ir.Node, opset: int, target: Target) -> list[Problem]:
    outputs = [
        ir.Value(name=value.name, type=value.type, shape=value.shape) for value in node.outputs[: minimal.outputs]
    ]
    candidate = ir.Node(node.domain, node.op_type, node.inputs[: minimal.inputs], minimal.attributes, outputs=outputs)
    candidate.version = node.version
    left = {problem.message for problem in check.problems(candidate, opset, target)}
    detach([candidate])
    return [problem for problem in check.problems(node, opset, target) if problem.message not in left]

"""Traces the tensors that are in the NCHWc layout through a model, for one assumed block size.

A blocked tensor stands for an NCHW tensor whose channels are padded to a multiple of the block size. The padding is not
always zero, but no weight ever reads it.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir

from onnxfix.graph import all_nodes, attribute, constant, dims, inputs, label, need_constant, op_name
from onnxfix.graph.values import Array
from onnxfix.legality import validity
from onnxfix.rewrite import Unsupported

DOMAIN = "com.microsoft.nchwc"
CHANNEL_ALIGNMENT = 4  # ReorderInput takes no other channel counts

# The optimizer applies these ordinary operators to blocked tensors, since they do not depend on the layout.
_ELEMENTWISE = frozenset(
    "Add Sum Mul Identity Relu LeakyRelu Sigmoid HardSigmoid HardSwish Tanh Gelu "
    "com.microsoft::Gelu com.microsoft::FastGelu com.microsoft::QuickGelu".split()
)


class Contradiction(Unsupported):
    """The model cannot have been packed with the assumed block size."""


class Channels:
    """What is known about the channel count of a tensor.

    Tensors with only per-channel operators between them share a count. `join` merges their records, as in union-find.
    """

    def __init__(self, block: int) -> None:
        self._block = block
        self._merged_into: Channels | None = None
        self.padded: int | None = None
        self.stated: int | None = None  # the true count, where the model says it
        self.read = 0  # how many channels the consumers' weights look at
        self.written = 0  # how many the producers' weights fill

    @property
    def root(self) -> "Channels":
        root = self
        while root._merged_into:
            root = root._merged_into
        if root is not self:
            self._merged_into = root
        return root

    @property
    def count(self) -> int | None:
        """The channels that remain once the padding is trimmed."""
        root = self.root
        if root.stated or root.padded is None:
            return root.stated
        used = max(root.read, root.written, root.padded - self._block + 1)
        return _round_up(used, CHANNEL_ALIGNMENT)

    def learn(self, padded: int | None = None, stated: int | None = None, read: int = 0, written: int = 0) -> None:
        root = self.root
        for known, new in ((root.padded, padded), (root.stated, stated)):
            if known and new and known != new:
                raise Contradiction(f"one tensor has both {known} and {new} channels")
        root.padded, root.stated = root.padded or padded, root.stated or stated
        root.read, root.written = max(root.read, read), max(root.written, written)
        if root.padded and root.padded != _round_up(root.stated or root.padded, self._block):
            of = f" for {root.stated}" if root.stated and root.stated != root.padded else ""
            raise Contradiction(f"a blocked tensor has {root.padded} channels{of}")
        if root.stated and root.read > root.stated:
            raise Contradiction("a weight would read padding channels")

    def join(self, other: "Channels") -> None:
        if (merged := other.root) is not self.root:
            self.learn(merged.padded, merged.stated, merged.read, merged.written)
            merged._merged_into = self.root


@dataclass(frozen=True)
class Filter:
    """A convolution's packed weight."""

    value: ir.Value
    block: int
    blocks_inputs: bool  # OIHWBiBo, as against the OIHWBo of a depthwise convolution or an unblocked input

    def unpacked(self) -> Array:
        """OIHW, with the padding channels."""
        packed, b = need_constant(self.value, "weight"), self.block
        outputs, channels, height, width = packed.shape
        if self.blocks_inputs:
            blocks = packed.reshape(outputs // b, channels // b, height, width, b, b).transpose(0, 5, 1, 4, 2, 3)
        else:
            blocks = packed.reshape(outputs // b, channels, height, width, b).transpose(0, 4, 1, 2, 3)
        return blocks.reshape(packed.shape)

    @cached_property
    def extent(self) -> tuple[int, int]:
        """The numbers of output and input channels, not counting trailing channels that are all zero."""
        outputs, channels = np.nonzero(self.unpacked().any(axis=(2, 3)))
        return int(outputs.max(initial=-1)) + 1, int(channels.max(initial=-1)) + 1


class Layout:
    """The blocked tensors and packed weights of a graph, for one block size.

    The constructor raises `Contradiction` if the block size does not fit, and `Unsupported` if a blocked tensor is used
    in a way that onnxfix does not know.
    """

    def __init__(self, graph: ir.Graph, block: int) -> None:
        self.block = block
        self.nodes: list[ir.Node] = []  # all that read or write a blocked tensor, in order
        self.channels: dict[ir.Value, Channels] = {}
        self.filters: dict[ir.Node, Filter] = {}
        self._split: set[ir.Value] = set()  # reshaped to their true five dimensions, in order to broadcast
        for node in all_nodes(graph):
            if node.domain == DOMAIN or any(value in self.channels for value in node.inputs):
                self._trace(node)
                self.nodes.append(node)
        if leaked := next((value for value in self.channels if value.is_graph_output()), None):
            raise Unsupported(f"the output {leaked.name} is in the blocked layout")

    def _trace(self, node: ir.Node) -> None:
        if reason := validity.malformation(node):
            raise Unsupported(f"{label(node)} {reason}")
        own = node.op_type if node.domain == DOMAIN else None
        if own == "ReorderOutput":
            self._operand(node, 0).learn(stated=attribute(node, "channels"))
            return
        if own == "ReorderInput":
            channels = self._reorder_input(node)
        elif own == "Conv":
            channels = self._convolution(node)
        elif own in ("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool", "Upsample"):
            channels = self._operand(node, 0)
        elif op_name(node) in _ELEMENTWISE:
            channels = self._elementwise(node)
        elif op_name(node) == "Concat" and attribute(node, "axis") == 1:
            channels = self._concatenation(node)
        elif op_name(node) == "Reshape":
            channels = self._reshape(node)
        else:
            raise _unknown_use(node)
        self.channels[node.outputs[0]] = channels

    def _operand(self, node: ir.Node, position: int, *, split: bool = False) -> Channels:
        value = node.inputs[position]
        if value is None or value not in self.channels or (value in self._split) != split:
            raise Unsupported(f"{label(node)} ({node.op_type}) mixes blocked and plain tensors")
        return self.channels[value]

    def _reorder_input(self, node: ir.Node) -> Channels:
        if node.inputs[0] in self.channels:
            raise _unknown_use(node)
        channels = Channels(self.block)
        if size := entering_channels(node):
            channels.learn(_round_up(size, self.block), size)
        return channels

    def _convolution(self, node: ir.Node) -> Channels:
        x, weight, bias, residual = inputs(node, 4)
        shape, groups = dims(weight) or (), attribute(node, "group", 1)
        if len(shape) != 4 or constant(weight) is None or (bias is not None and constant(bias) is None):
            raise Unsupported(f"the weights of {label(node)} are not constant")
        outputs, per_group = weight.shape[:2]
        is_depthwise = groups > 1 and per_group == 1 and outputs == groups
        packed = self.filters[node] = Filter(weight, self.block, x in self.channels and not is_depthwise)
        source = self._operand(node, 0) if x in self.channels or groups > 1 else None
        result = source if source and is_depthwise else Channels(self.block)
        result.learn(outputs)
        if source is None and per_group >= self.block:
            raise Contradiction(f"a convolution reads {per_group} unblocked channels")
        if source and not is_depthwise:
            if per_group % self.block or (outputs // groups) % self.block:
                raise Contradiction(f"a convolution maps {per_group} blocked channels to {outputs // groups}")
            if groups > 1:  # never padded
                source.learn(per_group * groups, per_group * groups)
                result.learn(stated=outputs)
            else:
                source.learn(per_group, read=packed.extent[1])
        result.learn(written=packed.extent[0])
        if residual is not None:
            result.join(self._operand(node, 3))
        return result

    def _elementwise(self, node: ir.Node) -> Channels:
        split = node.inputs[0] in self._split
        if "Gelu" in node.op_type and any(node.inputs[1:]):
            raise _unknown_use(node)
        first, *rest = (self._operand(node, position, split=split) for position in range(len(node.inputs)))
        for other in rest:
            first.join(other)
        if split:
            self._split.add(node.outputs[0])
        return first

    def _concatenation(self, node: ir.Node) -> Channels:
        """The optimizer concatenates only tensors without padding."""
        parts = [self._operand(node, position).root for position in range(len(node.inputs))]
        for part in parts:
            part.learn(stated=part.padded)
        whole = Channels(self.block)
        if all(part.padded for part in parts):
            total = sum(part.padded or 0 for part in parts)
            whole.learn(total, total)
        return whole

    def _reshape(self, node: ir.Node) -> Channels:
        shape = constant(node.inputs[1])
        match None if shape is None or attribute(node, "allowzero") else shape.tolist():
            case [0, blocks, 0, 0, size] if blocks:
                if size != self.block:
                    raise Contradiction(f"a Reshape splits the channels into blocks of {size}")
                channels, padded = self._operand(node, 0), blocks * size
                self._split.add(node.outputs[0])
            case [0, padded, 0, 0] if padded:
                channels = self._operand(node, 0, split=True)
            case _:
                raise _unknown_use(node)
        channels.learn(padded if padded > 0 else None)  # older releases write -1
        return channels


def entering_channels(reorder: ir.Node) -> int | None:
    """The channels of a ReorderInput's input."""
    shape = dims(reorder.inputs[0]) or ()
    size = shape[3 if attribute(reorder, "channels_last") else 1] if len(shape) == 4 else None
    return size if isinstance(size, int) else None


def _unknown_use(node: ir.Node) -> Unsupported:
    return Unsupported(f"onnxfix does not know what {label(node)} ({node.op_type}) does to a blocked tensor")


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple

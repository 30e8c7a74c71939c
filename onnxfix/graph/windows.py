"""The geometry of a pooling or convolution window, for the quirks that depend on it and the passes that avoid them."""

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from onnxfix.graph.nodes import attribute
from onnxfix.graph.values import dims

_LONGEST_STRIDE = 2**16  # far beyond real strides; it keeps the search short for a damaged model


@dataclass(frozen=True)
class WindowAxis:
    """One spatial axis. Methods that take a `size` work on anything with the arithmetic of natural numbers."""

    size: int | None
    kernel: int
    stride: int
    dilation: int
    pads: tuple[int, int]
    auto_pad: str
    ceil_mode: bool

    @property
    def extent(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def is_same(self) -> bool:
        return self.auto_pad.startswith("SAME")

    def same_total(self, size: Any) -> Any:
        """The padding that SAME asks for. It is negative where the stride steps over the end."""
        return self.extent - 1 - (0 if self.stride == 1 else (size + self.stride - 1) % self.stride)

    def split(self, total: Any) -> tuple[Any, Any]:
        half = total // 2
        return (half, total - half) if self.auto_pad == "SAME_UPPER" else (total - half, half)

    @property
    def sizes(self) -> range:
        """The size or, if it is unknown, one example for each remainder modulo the stride."""
        first = self.extent if self.size is None else self.size
        return range(first, first + (min(self.stride, _LONGEST_STRIDE) if self.size is None else 1))

    def pads_at(self, size: int) -> tuple[int, int]:
        return self.split(max(self.same_total(size), 0)) if self.is_same else self.pads

    def _rounded_up(self, size: int) -> int:
        """How far the window that `ceil_mode` adds reaches beyond the padding; 0 if it adds none."""
        return (self.extent - size - sum(self.pads)) % self.stride if self.ceil_mode and not self.is_same else 0

    def _starts_in_padding(self, size: int) -> bool:
        return self.ceil_mode and not self.is_same and self.pads[1] + self._rounded_up(size) >= self.extent

    @property
    def may_start_in_padding(self) -> bool:
        """Whether `ceil_mode` may add a window that starts in the padding. ONNX says to drop such a window."""
        return any(map(self._starts_in_padding, self.sizes))

    @property
    def overhang(self) -> int:
        """The farthest that a window that is kept may reach beyond the padding."""
        return max(0 if self._starts_in_padding(size) else self._rounded_up(size) for size in self.sizes)


def window_axes(node: ir.Node) -> list[WindowAxis]:
    """Empty if the kernel's shape is unknown, or the attributes do not fit together."""
    weights = dims(node.inputs[1]) if node.op_type.startswith("Conv") else None
    kernel: Any = attribute(node, "kernel_shape") or (weights or ())[2:]
    count, auto_pad = len(kernel), attribute(node, "auto_pad") or "NOTSET"
    strides, dilations = (attribute(node, name) or [1] * count for name in ("strides", "dilations"))
    pads = (attribute(node, "pads") if auto_pad == "NOTSET" else None) or [0] * 2 * count
    shape = (dims(node.inputs[0]) or (None,) * (count + 2))[2:]
    if not len(strides) == len(dilations) == len(shape) == count or len(pads) != 2 * count:
        return []
    if not all(isinstance(number, int) and number > 0 for number in (*kernel, *strides, *dilations)):
        return []
    sizes = [size if isinstance(size, int) else None for size in shape]
    ends = zip(pads[:count], pads[count:], strict=True)
    ceil_mode = bool(attribute(node, "ceil_mode"))
    return [WindowAxis(*one, auto_pad, ceil_mode) for one in zip(sizes, kernel, strides, dilations, ends, strict=True)]

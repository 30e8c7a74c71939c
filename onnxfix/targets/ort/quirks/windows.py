"""Quirks of pooling and convolution.

Those of the CPU and of placement were measured in every release. Those of a running CUDA kernel follow from its source.
"""

from collections.abc import Callable

import onnx_ir as ir

from onnxfix.graph import attribute, rank
from onnxfix.graph.windows import WindowAxis, window_axes
from onnxfix.targets.problems import ORT, Effect, runtimes
from onnxfix.targets.quirk import Quirk

_POOLS = "AveragePool LpPool MaxPool"


def _on_any_axis(condition: Callable[[WindowAxis], object]) -> Callable[[ir.Node], bool]:
    return lambda node: any(map(condition, window_axes(node)))


def _is_dilated(node: ir.Node) -> bool:
    return any(axis.dilation > 1 for axis in window_axes(node))


def _counts_padding_of_overhang(node: ir.Node) -> bool:
    return bool(attribute(node, "count_include_pad")) and any(axis.overhang for axis in window_axes(node))


def _is_padded_unevenly(axis: WindowAxis) -> bool:
    return any(begin != end for begin, end in map(axis.pads_at, axis.sizes))


def _skips_the_start(axis: WindowAxis) -> bool:
    """ONNX Runtime splits a negative padding between both ends, where the standard has none."""
    return axis.is_same and bool(min(map(axis.same_total, axis.sizes)) < -1 - (axis.auto_pad == "SAME_LOWER"))


def _crops_unevenly(node: ir.Node) -> bool:
    pads = attribute(node, "pads", [])
    return pads[: len(pads) // 2] != pads[len(pads) // 2 :] or str(attribute(node, "auto_pad")).startswith("SAME")


QUIRKS = [
    Quirk(
        _POOLS,
        "with ceil_mode, this release keeps a last pooling window that sees only padding",
        Effect.WRONG,
        runtimes(last="1.20"),
        _on_any_axis(lambda axis: axis.may_start_in_padding),
    ),
    Quirk(
        _POOLS,
        "pooling works out SAME padding as if there were no dilations",
        Effect.WRONG,
        ORT,
        _on_any_axis(lambda axis: axis.is_same and axis.dilation > 1 and axis.kernel > 1),
    ),
    Quirk(
        _POOLS,
        "with SAME padding and a stride beyond the kernel, pooling skips the first elements",
        Effect.WRONG,
        ORT,
        _on_any_axis(_skips_the_start),
    ),
    Quirk(
        _POOLS,
        "pooling takes no padding as large as its kernel",
        Effect.FAILS,
        ORT,
        _on_any_axis(lambda axis: max(axis.pads) >= axis.kernel),
        "Pad should be smaller than kernel",
    ),
    Quirk(
        "AveragePool",
        "AveragePool counts what lies beyond the padding when ceil_mode pushes a window there",
        Effect.WRONG,
        runtimes("cpu", last="1.28"),  # from 1.21 on only before opset 19, or in the blocked layout
        lambda node: _counts_padding_of_overhang(node) and not _is_dilated(node),
    ),
    Quirk(
        "AveragePool",
        "AveragePool divides a dilated window that ceil_mode pushes beyond the padding by less than ONNX does",
        Effect.WRONG,
        runtimes(first="1.21"),
        lambda node: _counts_padding_of_overhang(node) and _is_dilated(node),
    ),
    Quirk(
        "AveragePool",
        "CUDA's AveragePool counts the padding at the start of an axis for its end too",
        Effect.WRONG,
        runtimes("cuda", last="1.28"),
        lambda node: attribute(node, "count_include_pad") and any(map(_is_padded_unevenly, window_axes(node))),
    ),
    Quirk(
        "AveragePool", "CUDA's AveragePool ignores dilations", Effect.WRONG, runtimes("cuda", last="1.28"), _is_dilated
    ),
    Quirk(
        "MaxPool",
        "CUDA's MaxPool misplaces a dilated window that starts in the padding",
        Effect.WRONG,
        runtimes("cuda"),  # reported against 1.28; no release is known to have the fix
        _on_any_axis(lambda axis: axis.dilation > 1 and axis.pads[0] > 0),
    ),
    Quirk(
        f"{_POOLS} MaxUnpool",
        "pooling takes at most three spatial axes",
        Effect.FAILS,
        ORT,
        lambda node: len(window_axes(node)) > 3,
        "Unsupported pooling size",
    ),
    Quirk(
        "Conv",
        "Conv takes no dilations with SAME padding",
        Effect.FAILS,
        ORT,
        _on_any_axis(lambda axis: axis.is_same and axis.dilation > 1),
        "Dilation not supported for AutoPadType::SAME_UPPER or AutoPadType::SAME_LOWER",
    ),
    Quirk(
        "ConvTranspose",
        "CUDA leaves a ConvTranspose with unequal or SAME padding to the CPU",
        Effect.STRANDED,
        runtimes("cuda"),
        _crops_unevenly,
        "to CPU because it requires asymmetric padding",
    ),
    Quirk(
        "LRN",
        "LRN takes only an odd size",
        Effect.FAILS,
        ORT,
        lambda node: attribute(node, "size") % 2 == 0,
        "% 2 == 1 was false",
    ),
    Quirk(
        "LRN",
        "LRN takes only 4-D input",
        Effect.FAILS,
        ORT,
        lambda node: rank(node.inputs[0]) not in (None, 4),
        "NumDimensions() == 4 was false",
    ),
]

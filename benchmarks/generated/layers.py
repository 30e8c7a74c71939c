"""Recipes for the layers of networks: windows, norms, sampling and recurrence."""

import numpy as np

from benchmarks.generated.sketch import need

_IMAGES = (3, 4, 4, 4, 5)
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def _window(g, x, dilates=True):
    """The attributes of a window that fits the input."""
    sizes = x.shape[2:]
    need(all(sizes))
    kernel = [g.rng.randint(1, min(3, size)) for size in sizes]
    window = {"kernel_shape": kernel, "strides": g.maybe([g.pick(1, 2) for _ in sizes])}
    if g.chance(0.2):
        return window | {"auto_pad": g.pick("SAME_UPPER", "SAME_LOWER", "VALID")}
    dilations = [g.pick(1, 2) if size > 2 * taps - 2 else 1 for size, taps in zip(sizes, kernel, strict=True)]
    pads = [g.rng.randrange(min(2, taps)) for taps in kernel * 2]
    return window | {"pads": g.maybe(pads), "dilations": g.maybe(dilations) if dilates else None}


def _convolution(g, op):
    x = g.take(*_IMAGES)
    channels, window = x.shape[1], _window(g, x)
    need(channels)
    groups, each = g.pick(1, 1, channels) if op != "ConvTranspose" else 1, g.pick(1, 2, 4)
    filters = [channels, each] if op == "ConvTranspose" else [groups * each, channels // groups]
    weight = g.new(filters + window["kernel_shape"], x.dtype, -1, 1, constant=0.9)
    third = g.new([] if op == "ConvInteger" else [groups * each], x.dtype, constant=0.9)
    window["kernel_shape"] = g.maybe(window["kernel_shape"])
    g.emit(op, x, weight, g.maybe(third), group=groups, **window)


def _pool(g, op):
    x = g.take(*_IMAGES)
    window = _window(g, x, dilates=op == "MaxPool")
    ceil_mode = None if "auto_pad" in window else g.pick(None, None, 1)
    choices = {"ceil_mode": ceil_mode, "count_include_pad": g.maybe(1), "p": g.maybe(1)}
    g.emit(op, x, rounds=op != "MaxPool", as_if=_explicit_pads(x, **window), **choices, **window)


def _explicit_pads(x, kernel_shape, strides, auto_pad="", **others):
    if not auto_pad.startswith("SAME"):
        return None
    axes = zip(x.shape[2:], kernel_shape, strides or [1] * x.rank, strict=False)
    totals = [max(0, taps - 1 - (size - 1) % stride) for size, taps, stride in axes]
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return {"auto_pad": "NOTSET", "pads": less + more if auto_pad == "SAME_UPPER" else more + less}


def _global_pool(g, op):
    x = g.take(*_IMAGES)
    g.emit(op, x, rounds=op != "GlobalMaxPool")


def _channel_norm(g, op):
    """A large epsilon keeps a norm from amplifying the rounding errors of a flat input."""
    x = g.take(*_IMAGES, *[2] * (op == "BatchNormalization"), within=(-16, 16))
    ranges = [(-2, 2), (-2, 2), *[(-1, 1), (0.5, 2)] * (op == "BatchNormalization")]
    parameters = [g.new([x.shape[1]], x.dtype, *limits, constant=0.9) for limits in ranges]
    g.emit(op, x, *parameters, rounds=True, epsilon=0.25, num_groups=g.pick(1, x.shape[1]))


def _layer_norm(g, op):
    x = g.take(1, 2, 3, 3, 4, within=(-16, 16))
    axis = g.pick(-1, g.axis(x.rank))
    scale, bias = (g.new(x.shape[axis:], x.dtype, constant=0.9) for _ in range(2))
    g.emit(op, x, scale, B=g.maybe(bias), rounds=True, axis=axis, epsilon=0.25)


def _lp_norm(g, op):
    x = g.take(1, 2, 3, within=(0.25, 16))
    g.emit(op, x, rounds=True, axis=g.maybe(g.axis(x.rank)), p=g.maybe(1))


def _resize(g, op):
    x = g.take(3, 4, 4, 4)
    need(g.opset >= 11 and x.array.size)
    mode = g.pick("nearest", "linear", "cubic") if x.dtype.kind == "f" else "nearest"
    sizes = [*x.shape[:2], *(g.pick(size * 2, size * 4, size // 2 if size % 2 == 0 else size) for size in x.shape[2:])]
    by_scales, nothing = g.chance(0.5), g.given(np.zeros(0, "f4"), constant=1) if g.opset < 13 else None
    transformations = ["asymmetric", "pytorch_half_pixel", *["align_corners"] * (mode != "nearest")]
    g.emit(
        op,
        x,
        nothing,
        np.divide(sizes, x.shape, dtype="f4") if by_scales else nothing,
        None if by_scales else g.given(np.array(sizes, "i8"), constant=1),
        rounds=mode != "nearest",
        mode=mode,
        coordinate_transformation_mode=g.maybe(g.pick(*transformations)),
        nearest_mode=g.maybe(g.pick("floor", "ceil", "round_prefer_ceil")),
    )


def _grid_sample(g, op):
    x = g.take(4)
    need(x.dtype.kind == "f")
    grid = g.new([x.shape[0], g.pick(1, 2), g.pick(1, 3), 2], x.dtype, -1.25, 1.25, constant=0.2)
    padding = g.maybe(g.pick("border", "reflection"))
    g.emit(op, x, grid, rounds=True, padding_mode=padding, align_corners=g.maybe(1))


def _recurrent(g, op):
    x, hidden = g.take(3, within=(-4, 4)), g.pick(1, 3)
    rows = _GATES[op] * hidden
    weights = [g.new([1, rows, columns], x.dtype, -0.5, 0.5, constant=0.9) for columns in (x.shape[2], hidden)]
    bias = g.maybe(g.new([1, 2 * rows], x.dtype, -1, 1, constant=0.9))
    g.emit(op, x, *weights, bias, outputs=2, rounds=True, hidden_size=hidden, linear_before_reset=g.maybe(1))


def _attention(g, op):
    query = g.take(4, within=(-4, 4))
    need(query.array.size)
    batch, heads, steps, size = query.shape
    shared, length = g.pick(1, heads), g.pick(steps, 3)
    key, value = (g.new([batch, shared, length, size], query.dtype, -1, 1, constant=0) for _ in range(2))
    mask = g.maybe(g.new([steps, length], query.dtype, constant=0.3))
    g.emit(op, query, key, value, mask, rounds=True, is_causal=g.maybe(1), scale=g.maybe(0.25))


RECIPES = {
    "Attention": _attention, "AveragePool": _pool, "BatchNormalization": _channel_norm, "Conv": _convolution,
    "ConvInteger": _convolution, "ConvTranspose": _convolution, "GlobalAveragePool": _global_pool,
    "GlobalMaxPool": _global_pool, "GridSample": _grid_sample, "GroupNormalization": _channel_norm, "GRU": _recurrent,
    "InstanceNormalization": _channel_norm, "LayerNormalization": _layer_norm, "LpNormalization": _lp_norm,
    "LpPool": _pool, "LSTM": _recurrent, "MaxPool": _pool, "Resize": _resize, "RMSNormalization": _layer_norm,
    "RNN": _recurrent,
}  # fmt: skip

"""TensorRT's quirks in RNN, GRU and LSTM."""

import onnx_ir as ir

from onnxfix.graph import attribute
from onnxfix.legality.example import Example
from onnxfix.runtimes.tensorrt.quirks import miscomputed, refused

_RECURRENCE = "(float[3, 1, 4] x) => (y, h) <float[1, {0}, 4] w, float[1, {0}, 2] r> {{ y, h = {1}(x, w, r) }}"


def _differs_by_direction(node: ir.Node) -> bool:
    lists = (attribute(node, name, []) for name in ("activations", "activation_alpha", "activation_beta"))
    is_both = attribute(node, "direction") == "bidirectional"
    return is_both and any(listed[: len(listed) // 2] != listed[len(listed) // 2 :] for listed in lists)


QUIRKS = [
    miscomputed(
        "GRU LSTM RNN",
        "ignores layout=1",
        lambda node: attribute(node, "layout"),
        Example(14, _RECURRENCE.format(2, "RNN<hidden_size = 2, layout = 1>")),
    ),
    refused(
        "GRU LSTM RNN",
        "needs a recurrent layer's hidden_size stated",
        lambda node: attribute(node, "hidden_size") is None,
        Example(14, _RECURRENCE.format(6, "GRU")),
    ),
    refused(
        "GRU LSTM RNN",
        "has no input_forget, and wants the same activations in both directions",
        lambda node: attribute(node, "input_forget") or _differs_by_direction(node),
        Example(14, _RECURRENCE.format(8, "LSTM<hidden_size = 2, input_forget = 1>")),
    ),
]

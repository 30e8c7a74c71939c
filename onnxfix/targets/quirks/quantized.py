"""Quirks of the kernels for quantized operators."""

from onnxfix.targets.quirks.quirk import Quirk

QUIRKS: list[Quirk] = []

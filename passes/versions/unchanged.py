"""Versions that only reword the text, or add attributes and inputs whose defaults keep the old meaning."""

from onnxfix.rewrite import Step

STEPS = [
    Step("Add Sub Mul Div Reshape", 14),
    Step("Shape", 15),
    Step("ScatterND ScatterElements Loop", 16),
    Step("ScatterND ScatterElements", 18),
    Step("Cast", 19),
]

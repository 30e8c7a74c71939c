"""Quirks that several of ONNX Runtime's providers have. A quirk of one provider is in that provider's package.

The `QUIRKS` of each module are collected automatically. In every package, a module is named for a family of operators,
unless the fault has a cause that spans families: the optimizer, empty tensors, omitted operands, a limit on ranks, or
extreme values.
"""

FUSES_OPSET_21 = "1.25"  # before this release, the fusions did not know the operator versions of opset 21

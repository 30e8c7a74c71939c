"""Spellings that ONNX Runtime's optimizer does not break."""

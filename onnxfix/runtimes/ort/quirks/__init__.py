"""Quirks that ONNX Runtime has whichever provider runs a node. Each module's `QUIRKS` is found by itself."""

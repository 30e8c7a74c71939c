"""Quirks of TensorRT. Each module's `QUIRKS` is found by itself."""

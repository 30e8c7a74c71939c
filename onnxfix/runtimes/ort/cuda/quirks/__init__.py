"""Quirks of the CUDA provider. Each module's `QUIRKS` is found by itself."""

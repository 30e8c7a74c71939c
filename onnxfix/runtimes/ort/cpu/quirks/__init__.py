"""Quirks of the CPU provider. Each module's `QUIRKS` is found by itself."""

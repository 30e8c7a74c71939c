"""Chooses which tensors are float16 and which are float32: for a model that overflows, and for `--float16`."""

"""Quantized operators: undoing their fusions, and computing them where there is no kernel."""

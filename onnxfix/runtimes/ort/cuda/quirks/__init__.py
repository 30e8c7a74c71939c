"""Quirks of the CUDA provider alone. The `QUIRKS` of each module are collected automatically."""

MOST_ROWS = 65535  # the largest batch, or number of steps, that several kernels and cuDNN take
NO_KERNEL_FITS = "CUDA kernel not supported. Fallback to CPU execution provider"

"""Tensors without elements, which many kernels get wrong."""

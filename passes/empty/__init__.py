"""Passes for tensors with no elements, which many kernels refuse or get wrong.

`fixed_sizes` is for shapes that are known to contain a 0, and `dynamic_sizes` for sizes that can be 0 at run time.
"""

"""Equivalent forms of a node that failed when the model was run, although no known fault explains the failure.

Each form is likely to take another code path in the kernel, and only another run can show whether that helps. So every
pass here has `only_for=OBSERVED`.
"""

"""Passes that change the element type in which a node computes or a tensor is held, and that tidy the Casts.

`type_ranges` has no passes. It says which types can represent which values, for other packages too.
"""

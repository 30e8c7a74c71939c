"""Selections, whose size depends on the data: NonZero and non-maximum suppression, at fixed sizes."""

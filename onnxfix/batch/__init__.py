"""Repairing a whole tree of models."""

from onnxfix.batch.mirror import repair_many

__all__ = ["repair_many"]

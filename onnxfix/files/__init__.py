"""The only code that reads or writes a model."""

from onnxfix.files.reading import ModelLike, Source, read
from onnxfix.files.writing import Staged, destination, stage, write_temporary

__all__ = ["ModelLike", "Source", "Staged", "destination", "read", "stage", "write_temporary"]

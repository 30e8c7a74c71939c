"""The small files that show a difference or a fault to someone else."""

import io
import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from onnxfix.errors import OnnxfixError
from onnxfix.verification.inputs import Feed


def files(models: Mapping[str, bytes], feed: Feed) -> dict[str, bytes]:
    arrays: dict[str, Any] = {f"in:{name}": array for name, array in feed.items()}
    np.savez(archive := io.BytesIO(), **arrays)
    return {f"{name}.onnx": content for name, content in models.items()} | {"inputs.npz": archive.getvalue()}


def save(contents: Mapping[str, bytes], parent: Path) -> Path:
    """Into a numbered subfolder, if their names are taken."""
    folders = itertools.chain([parent], (parent / str(number) for number in itertools.count(2)))
    folder = next(place for place in folders if not any(os.path.lexists(place / name) for name in contents))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in contents.items():
            (folder / name).write_bytes(content)
    except OSError as error:
        raise OnnxfixError(f"cannot write the reproducer to {folder}: {error.strerror}") from error
    return folder

"""Builds and saves reproducers: small models and inputs that show a difference or a fault."""

import copy
import io
import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix.errors import OnnxfixError
from onnxfix.files.writing import in_memory
from onnxfix.graph.inference import restore_declarations
from onnxfix.runtimes.runner import Feed


def files(models: Mapping[str, ir.Model], feed: Feed) -> dict[str, bytes]:
    """The files' contents by name. Each model gets the inputs of all, so that one feed serves them."""
    for model in models.values():
        restore_declarations(model.graph)
    protos = {name: in_memory(model) for name, model in models.items()}
    inputs = {info.name: copy.copy(info) for proto in protos.values() for info in proto.graph.input}
    for proto in protos.values():
        del proto.graph.input[:]
        proto.graph.input.extend(inputs.values())
    arrays: dict[str, Any] = {f"in:{name}": feed[name] for name in inputs if name in feed}
    np.savez(archive := io.BytesIO(), **arrays)
    contents = {f"{name}.onnx": proto.SerializeToString() for name, proto in protos.items()}
    return contents | {"inputs.npz": archive.getvalue()}


def save(contents: Mapping[str, bytes], parent: Path) -> Path:
    """Write the files into `parent`, or into a numbered subfolder if their names are taken."""
    folders = itertools.chain([parent], (parent / str(number) for number in itertools.count(2)))
    folder = next(place for place in folders if not any(os.path.lexists(place / name) for name in contents))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in contents.items():
            (folder / name).write_bytes(content)
    except OSError as error:
        raise OnnxfixError(f"cannot write the reproducer to {folder}: {error.strerror}") from error
    return folder

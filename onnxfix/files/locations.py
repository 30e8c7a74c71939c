"""Finds a model's external data, and keeps a model from naming files that are none of its business."""

import os
from pathlib import Path, PureWindowsPath

import onnx
import onnx_ir as ir

from onnxfix.errors import OnnxfixError
from onnxfix.files.tensors import DataFile, FileTensor
from onnxfix.graph.marks import EXTERNAL


class DataFinder:
    def __init__(self, model_path: Path | None, data_root: Path | None) -> None:
        self._folder = (model_path.parent if model_path else data_root or Path()).absolute()
        self._in_memory = model_path is None
        # In the Hugging Face cache the model and its data are both links into one folder of blobs.
        self._homes = [self._folder.resolve(), *([model_path.resolve().parent] if model_path else [])]
        self._data_root = data_root.resolve() if data_root else None
        self.files: dict[str, DataFile] = {}  # by location, as the model spells it
        self.awkward: dict[str, str] = {}  # location -> why ONNX Runtime will not follow it

    def tensor(self, proto: onnx.TensorProto) -> FileTensor:
        entries = {entry.key: entry.value for entry in proto.external_data}
        location = entries.get("location", "")
        if location not in self.files:
            self.files[location] = self._find(location, proto.name)
        file = self.files[location]
        try:
            offset = int(entries.get("offset") or 0)
            tensor = FileTensor(file, offset, ir.DataType(proto.data_type), ir.Shape(proto.dims))
            sound = offset >= 0 and int(entries.get("length") or 0) in (0, tensor.nbytes)
        except (TypeError, ValueError):
            sound = False
        if not sound:
            raise OnnxfixError(f"the external tensor {proto.name!r} has a bad offset, length or type. Export it again")
        if offset + tensor.nbytes > file.size:
            raise OnnxfixError(
                f"the data file {location} is too short: it has {file.size:,} bytes, and the tensor {proto.name!r} "
                f"ends at byte {offset + tensor.nbytes:,}. Copy or download it again"
            )
        tensor.meta[EXTERNAL] = True
        return tensor

    def adopt(self, tensors: list[ir.TensorProtocol]) -> list[ir.TensorProtocol]:
        """The same tensors, with onnx-ir's external ones checked and tracked as those of a file are."""
        external = {index: t for index, t in enumerate(tensors) if isinstance(t, ir.ExternalTensor)}
        # onnx-ir gives no folder to the tensors inside functions.
        usual = next((tensor.base_dir for tensor in external.values() if tensor.base_dir), ".")
        finders = {
            t.base_dir: DataFinder(Path(t.base_dir or usual, "model"), self._data_root) for t in external.values()
        }
        found = {i: finders[t.base_dir].tensor(ir.serde.serialize_tensor(t)) for i, t in external.items()}
        self.files |= {str(file.path): file for finder in finders.values() for file in finder.files.values()}
        return [found.get(index, tensor) for index, tensor in enumerate(tensors)]

    def _find(self, location: str, tensor_name: str) -> DataFile:
        if not location or "\0" in location:
            raise OnnxfixError(f"the external tensor {tensor_name!r} names no data file. Export the model again")
        path = self._folder / location
        if "\\" in location and os.sep == "/" and not os.path.lexists(path):
            self.awkward[location] = "has backslashes, which only Windows follows"
            path = self._folder / PureWindowsPath(location).as_posix()
        resolved = Path(os.path.realpath(path))
        if not any(map(resolved.is_relative_to, self._homes)):
            if self._data_root is None or not resolved.is_relative_to(self._data_root):
                raise OnnxfixError(
                    f"the data location {location} leads outside the model's folder. "
                    "If you trust the model, allow that with --data-root FOLDER"
                )
            self.awkward[location] = "leads outside the model's folder"
        elif Path(location).is_absolute() or ".." in PureWindowsPath(location).parts:
            self.awkward[location] = "is not a plain relative path"
        if not path.is_file():
            advice = (
                "Pass the model's path, or data_root" if self._in_memory else "Copy or download it next to the model"
            )
            raise OnnxfixError(f"the data file {location} is missing from {self._folder}. {advice}")
        return DataFile.at(path)

"""Finds a model's external data files, and refuses locations outside the folders that are allowed."""

import os
from pathlib import Path, PureWindowsPath

import onnx
import onnx_ir as ir

from onnxfix import hub
from onnxfix.errors import OnnxfixError
from onnxfix.files.tensors import DataFile, FileTensor
from onnxfix.graph.meta_keys import EXTERNAL, FileFault
from onnxfix.runtimes import Trait

_LOCATING_KEYS = ("location", "offset", "length", "checksum")


class DataFinder:
    def __init__(self, model_path: Path | None, data_root: Path | None) -> None:
        self._folder = (model_path.parent if model_path else data_root or Path()).absolute()
        self._in_memory = model_path is None
        # ONNX Runtime also looks beside the file that a linked model leads to.
        self._allowed_folders = [self._folder.resolve(), *([model_path.resolve().parent] if model_path else [])]
        self._data_root = data_root.resolve() if data_root else None
        self.files: dict[str, DataFile] = {}  # by location, as the model spells it
        self.faults: set[FileFault] = set()  # why ONNX Runtime would refuse these locations

    def tensor(self, proto: onnx.TensorProto) -> FileTensor:
        entries = {entry.key: entry.value for entry in proto.external_data}
        location = entries.get("location", "")
        if location not in self.files:
            self.files[location] = self._find(location, proto.name)
        file = self.files[location]
        self._check_keys(entries, proto.name)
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

    def _check_keys(self, entries: dict[str, str], tensor_name: str) -> None:
        """ONNX Runtime refuses a key that it does not know, and an empty value (tensor_external_data_info.cc)."""
        location = entries["location"]
        for key, value in entries.items():
            if key.startswith("prepacked"):
                self.faults.add(
                    FileFault("a data file holds pre-packed weights", location, Trait.READS_PREPACKED_WEIGHTS)
                )
            elif key == "basepath":  # onnx writes this key for the folder that it loaded the data from
                self.faults.add(FileFault("a data location has a basepath", location))
            elif key not in _LOCATING_KEYS:
                raise OnnxfixError(
                    f"the external tensor {tensor_name!r} has the unknown key {key!r}, which may change what its bytes "
                    "mean. Export the model again"
                )
            elif not value:
                self.faults.add(FileFault(f"a data location has an empty {key}", location))

    def _is_in_hub_cache(self, path: Path, resolved: Path) -> bool:
        """Whether the path is one of the Hub snapshot's own links to a blob. Other blobs may be other repositories'."""
        blobs = hub.blob_folders(path.parent.resolve())
        is_own = path.parent.resolve().is_relative_to(self._allowed_folders[0])
        return is_own and any(map(resolved.is_relative_to, blobs))

    def _find(self, location: str, tensor_name: str) -> DataFile:
        if not location or "\0" in location:
            raise OnnxfixError(f"the external tensor {tensor_name!r} names no data file. Export the model again")
        path = self._folder / location
        if "\\" in location and os.sep == "/" and not os.path.lexists(path):
            self.faults.add(FileFault("a data location has backslashes, which only Windows follows", location))
            path = self._folder / PureWindowsPath(location).as_posix()
        resolved = Path(os.path.realpath(path))
        if any(map(resolved.is_relative_to, self._allowed_folders)):
            if Path(location).is_absolute() or ".." in PureWindowsPath(location).parts:
                self.faults.add(FileFault("a data location is not a plain relative path", location))
        elif self._is_in_hub_cache(path, resolved):
            self.faults.add(
                FileFault("a data file is a link into another folder of the cache", location, Trait.FOLLOWS_LINKED_DATA)
            )
        elif self._data_root and resolved.is_relative_to(self._data_root):
            self.faults.add(FileFault("a data location leads outside the model's folder", location))
        else:
            raise OnnxfixError(
                f"the data location {location} leads outside the model's folder. "
                "If you trust the model, allow that with --data-root FOLDER"
            )
        if not path.is_file():
            advice = (
                "Pass the model's path, or data_root" if self._in_memory else "Copy or download it next to the model"
            )
            raise OnnxfixError(f"the data file {location} is missing from {self._folder}. {advice}")
        return DataFile.at(path)

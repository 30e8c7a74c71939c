"""Reads any kind of model into the IR, leaving its weights where they are."""

import copy
import mmap
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from onnxfix import hub
from onnxfix.errors import OnnxfixError
from onnxfix.files import file_types, input_checks, ir_conversion, protos, wire
from onnxfix.files.external_data import DataFinder
from onnxfix.files.tensors import DataFile, FileTensor
from onnxfix.graph import meta_keys

ModelLike = str | os.PathLike[str] | onnx.ModelProto | ir.Model | Any  # Any: onnx_graphsurgeon.Graph has no types

PROTOBUF_LIMIT = 2**31 - 1
BINARY = "protobuf"
LEFT_ON_DISK_BYTES = 4096
_IN_MODEL_FILE = f"onnxfix.{os.urandom(8).hex()}"  # random, so that no model can claim it


@dataclass(frozen=True)
class Source:
    """A model as the user gave it. Each `load` returns a new IR model that is safe to edit."""

    name: str
    skeleton: bytes  # the model, with a stub for each tensor in `held`
    held: Callable[[], ir_conversion.Tensors]
    file: DataFile | None = None
    format: str = BINARY
    data_files: dict[str, DataFile] = field(default_factory=dict)
    faults: list[meta_keys.FileFault] = field(default_factory=list)

    def load(self) -> ir.Model:
        try:
            model = ir_conversion.to_ir(onnx.ModelProto.FromString(self.skeleton), self.held())
        except OnnxfixError as error:
            raise OnnxfixError(f"{self.name}: {error}") from error
        model.meta[meta_keys.FILE_FAULTS] = self.faults
        model.meta[meta_keys.HAS_DATA_FILES] = bool(self.data_files)
        return model

    @property
    def outline(self) -> onnx.ModelProto:
        """The model without its weights. This is much quicker than `load`."""
        return onnx.ModelProto.FromString(self.skeleton)

    def is_at(self, path: Path) -> bool:
        """Whether writing to `path` would replace the source."""
        if self.file is None or not path.exists():
            return False
        entries = {self.file.path.parent.resolve() / self.file.path.name, self.file.path.resolve()}
        return path.parent.resolve() / path.name in entries

    @property
    def runnable_path(self) -> Path | None:
        """The file's path, if ONNX Runtime can open it without a repair."""
        if self.file is None or self.format != BINARY or self.faults:
            return None
        return self.file.path if str(self.file.path).isprintable() else None  # ORT takes only UTF-8 paths


def format_of(path: Path) -> str:
    return onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower()) or BINARY


def read(model: ModelLike, data_root: str | os.PathLike[str] | None = None) -> Source:
    root = Path(data_root) if data_root else None
    if hub.is_address(model):
        model = hub.fetch_model(str(model), data_locations)
    if isinstance(model, str | os.PathLike):
        return _read_file(Path(model), root)
    held: ir_conversion.Tensors = []
    finder = DataFinder(None, root)
    if isinstance(model, ir.Model):
        proto, held = ir_conversion.to_proto(
            model, lambda t: isinstance(t, ir.ExternalTensor) or t.nbytes > LEFT_ON_DISK_BYTES
        )
        held = finder.adopt(held)
    elif isinstance(model, onnx.ModelProto):
        proto = onnx.ModelProto()
        proto.CopyFrom(model)
    elif is_graphsurgeon(model):
        proto = _export(model)
    else:
        raise OnnxfixError(
            f"expected a path, onnx.ModelProto, onnx_ir.Model or onnx_graphsurgeon.Graph, not {type(model).__name__}"
        )
    return _source("the model", proto, held, finder)


def is_graphsurgeon(model: object) -> bool:
    return any(
        kind.__module__.startswith("onnx_graphsurgeon") and kind.__name__ == "Graph" for kind in type(model).mro()
    )


def _export(graph: Any) -> onnx.ModelProto:
    import onnx_graphsurgeon as gs

    imports = graph.import_domains  # exporting adds to this list in place
    graph.import_domains = copy.deepcopy(imports and list(imports))
    try:
        proto: onnx.ModelProto = gs.export_onnx(graph, do_type_check=False)
    finally:
        graph.import_domains = imports
    return proto


def data_locations(path: Path) -> set[str]:
    if file_types.what_it_is(path) or format_of(path) != BINARY:
        return set()
    tensors = protos.tensors(protos.scopes(_parse_binary(path, DataFile.at(path))))
    return {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}


def _read_file(path: Path, data_root: Path | None) -> Source:
    try:
        if path.is_dir():
            raise OnnxfixError(f"{path} is a folder. Name a model in it, or use `onnxfix batch`")
        file = DataFile.at(path)
        if not path.is_file():
            raise OnnxfixError(f"{path} is not a regular file. Save the model to a file first")
        if verdict := file_types.what_it_is(path):
            raise OnnxfixError(f"{path} {verdict}")
        form = format_of(path)
        proto = _parse_binary(path, file) if form == BINARY else _parse_text(path, form)
        return _source(str(path), proto, [], DataFinder(path, data_root), file, form)
    except FileNotFoundError as error:
        raise OnnxfixError(f"{path} does not exist. Check the path") from error
    except OSError as error:
        raise OnnxfixError(f"cannot read {path}: {error.strerror}") from error


def _parse_binary(path: Path, file: DataFile) -> onnx.ModelProto:
    try:
        with file.open() as handle, mmap.mmap(handle.fileno(), 0, access=mmap.ACCESS_READ) as buffer:
            serialized = without_weights(buffer)
        proto = _decode(serialized)
    except (wire.WireError, DecodeError) as error:
        with file.open() as handle:
            begins_like_a_model = handle.read(1) == b"\x08"  # the IR version
        if begins_like_a_model and isinstance(error, wire.Truncated):
            raise OnnxfixError(f"{path} is truncated: {error}. Copy or download it again") from error
        if "nested" in str(error) or "depth" in str(error).lower():
            raise OnnxfixError(f"{path} nests its subgraphs deeper than protobuf allows (about 30 levels)") from error
        raise OnnxfixError(f"{path} is not an ONNX model, or is damaged. Export or download it again") from error
    if not input_checks.has_valid_text(serialized):
        raise OnnxfixError(f"{path} holds names that are not UTF-8, so it is damaged. Export or download it again")
    return proto


def _decode(serialized: bytes) -> onnx.ModelProto:
    try:
        return onnx.ModelProto.FromString(serialized)
    except DecodeError:  # older protobuf gives no cause, so walk the message to raise a better error
        wire.edit_tensors(serialized, lambda start, end: True, lambda start, end: [])
        raise


def without_weights(buffer: wire.Buffer) -> bytes:
    """The serialized model, with each large `raw_data` replaced by its offset and length."""

    def leave_on_disk(start: int, end: int) -> list[wire.Piece]:
        parts = list(wire.fields(buffer, start, end))
        raw = [part for part in parts if part.number == wire.RAW_DATA and part.payload is not None]
        if not raw:
            return [buffer[start:end]]
        tensor = onnx.TensorProto.FromString(b"".join(buffer[p.start : p.end] for p in parts if p not in raw))
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            offset = raw[-1].payload or 0  # of repeated fields, protobuf keeps the last
            ir_conversion.point_to(tensor, location=_IN_MODEL_FILE, offset=offset, length=raw[-1].end - offset)
        return [tensor.SerializeToString()]

    pieces = wire.edit_tensors(buffer, lambda start, end: end - start > LEFT_ON_DISK_BYTES, leave_on_disk)
    return b"".join(piece for piece in pieces if isinstance(piece, bytes))


def _parse_text(path: Path, form: str) -> onnx.ModelProto:
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise OnnxfixError(
            f"{path} is not UTF-8 text (at byte {error.start}). Save it as UTF-8, or name it .onnx if it is binary"
        ) from error
    try:
        with warnings.catch_warnings(action="ignore"):  # onnx calls its own text format experimental
            proto: onnx.ModelProto = onnx.serialization.registry.get(form).deserialize_proto(text, onnx.ModelProto())
    except Exception as error:  # each format's parser has its own exception type
        said = error.args[0].decode(errors="replace") if error.args and isinstance(error.args[0], bytes) else str(error)
        detail = " ".join(said.split())[:200]
        raise OnnxfixError(f"{path} is not a model in the {form} format that its name promises: {detail}") from error
    return proto


def _source(
    name: str,
    proto: onnx.ModelProto,
    held: ir_conversion.Tensors,
    finder: DataFinder,
    file: DataFile | None = None,
    form: str = BINARY,
) -> Source:
    if not (proto.graph.node or proto.graph.output):
        raise OnnxfixError(f"{name} holds no graph, so it is not an ONNX model, or is truncated. Export it again")
    try:
        input_checks.check_size(proto)
        _stub_weights(proto, held, finder, file)
    except OnnxfixError as error:
        raise OnnxfixError(f"{name}: {error}") from error
    faults = sorted(finder.faults)
    if file and form == BINARY and file.size > PROTOBUF_LIMIT:
        faults.append(meta_keys.FileFault("the file is larger than protobuf's limit of 2 GiB", ""))
    return Source(name, proto.SerializeToString(), lambda: [_view(t) for t in held], file, form, finder.files, faults)


def _stub_weights(
    proto: onnx.ModelProto, held: ir_conversion.Tensors, finder: DataFinder, file: DataFile | None
) -> None:
    scopes, already_held = protos.scopes(proto), len(held)
    input_checks.check_attributes(scopes)
    training = [graph for info in proto.training_info for graph in (info.initialization, info.algorithm)]
    for tensor in (*protos.sparse_parts(scopes), *protos.tensors(list(training))):
        input_checks.check_tensor(tensor)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:  # these never become IR tensors, so they move inline
            tensor.raw_data = finder.tensor(tensor).tobytes()
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
    for tensor in protos.tensors(scopes):
        entries = {entry.key: entry.value for entry in tensor.external_data}
        if file and entries.get("location") == _IN_MODEL_FILE:
            input_checks.check_tensor(tensor, int(entries["length"]))
            shape, dtype = ir.Shape(tensor.dims), ir.DataType(tensor.data_type)
            ir_conversion.make_stub(tensor, FileTensor(file, int(entries["offset"]), dtype, shape), held)
        elif not (already_held and entries.get("location") == ir_conversion.STUB):
            input_checks.check_tensor(tensor)
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                ir_conversion.make_stub(tensor, finder.tensor(tensor), held)
            elif tensor.ByteSize() > LEFT_ON_DISK_BYTES and tensor.data_type != onnx.TensorProto.STRING:
                whole = onnx.TensorProto()
                whole.CopyFrom(tensor)
                for data in ("float_data", "int32_data", "int64_data", "double_data", "uint64_data"):
                    tensor.ClearField(data)
                ir_conversion.make_stub(tensor, ir.serde.TensorProtoTensor(whole), held)


def _view(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """A new tensor object over the same data, since the IR renames a tensor when its value is renamed."""
    view = ir.LazyTensor(lambda: tensor, tensor.dtype, ir.Shape(tensor.shape.numpy()))
    view.meta.update(tensor.meta)
    return view

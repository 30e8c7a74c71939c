"""Writes a model into a staging folder, then renames it into place. No existing data file is ever overwritten."""

import contextlib
import filecmp
import itertools
import os
import shutil
import tempfile
import threading
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import onnx
import onnx_ir as ir

from onnxfix.errors import OnnxfixError
from onnxfix.files import ir_conversion, protos, wire
from onnxfix.files.reading import BINARY, PROTOBUF_LIMIT, Source, format_of
from onnxfix.folders import STAGING_PREFIX, folder_beside
from onnxfix.graph import meta_keys

_INLINE_BYTES = 1024  # smaller tensors stay in the model file, where shape inference can read them
_ALIGNED_BYTES, _ALIGNMENT = 1 << 20, 1 << 16  # ONNX Runtime maps large tensors that begin on such a boundary
_HEADROOM = 1 << 20
_SYNC_SECONDS = 0.01


@dataclass(frozen=True)
class Staged:
    """A complete model in a hidden folder on the same file system as its destination."""

    path: Path
    destination: Path
    data: Sequence[Path] = ()  # its data files. Whatever a runtime writes beside them later is left behind.

    def publish(self) -> list[Path]:
        """Move it into place, the model file last, and return the files that make it up."""
        folder, home = self.path.parent, self.destination.parent
        placed = [home / file.relative_to(folder) for file in self.data]
        home.mkdir(parents=True, exist_ok=True)
        for file, place in zip(self.data, placed, strict=True):
            if not place.exists():  # one that exists has the same content
                place.parent.mkdir(parents=True, exist_ok=True)
                file.replace(place)
        if self.destination.is_file() and not self.destination.is_symlink():
            shutil.copymode(self.destination, self.path)
        self.path.replace(self.destination)
        return [self.destination, *placed]


def destination(out: str | os.PathLike[str], source: Source) -> Path:
    """The file to write: `out`, or the source's name inside it if it is a folder."""
    path = Path(out)
    if not os.fspath(out):
        raise OnnxfixError("the name for the result is empty")
    if path.suffix.lower() == ".ort":
        raise OnnxfixError(f"cannot write {path}: onnxfix writes ONNX, not the ORT format. Name the result .onnx")
    with _as_user_error(path):
        if path.is_dir() or os.fspath(out).endswith(("/", os.sep)):
            path /= source.file.path.name if source.file else "model.onnx"
        if path.exists() and not path.is_file():
            raise OnnxfixError(f"cannot write {path}: it is not a regular file")
        if path.exists() and any(path.samefile(data.path) for data in source.data_files.values()):
            raise OnnxfixError(f"{path} holds the weights of {source.name}. Choose another name for the result")
    return path


@contextlib.contextmanager
def stage(source: Source, model: ir.Model | None, out: Path) -> Iterator[Staged]:
    """Stage `model` for `out`, or a copy of the source if `model` is None. Whatever is not published is removed."""
    with _as_user_error(out), folder_beside(out) as folder:
        staged = Staged(Path(folder) / out.name, out)
        if model is not None or not _copy(source, staged):
            _write(model := model or source.load(), staged, external=has_data_files(model))
        data = sorted(file for file in Path(folder).rglob("*") if file.is_file() and file != staged.path)
        yield replace(staged, data=data)


@contextlib.contextmanager
def disposable_copy(source: Source) -> Iterator[Path]:
    """A copy of a model's files for a user's program, since converters write beside their input, or over it."""
    with tempfile.TemporaryDirectory(prefix="onnxfix-", ignore_cleanup_errors=True) as folder:
        path = Path(folder) / "model.onnx"
        with _as_user_error(path):
            if not _copy(source, Staged(path, path), durable=False):
                _write(source.load(), Staged(path, path), external=bool(source.data_files), durable=False)
        yield path


def has_data_files(model: ir.Model) -> bool:
    return bool(model.meta.get(meta_keys.HAS_DATA_FILES))


def write_temporary(model: ir.Model, path: Path, *, external: bool = False) -> Path:
    """Write a model into a scratch folder, for a runtime to open."""
    with _as_user_error(path):
        _write(model, Staged(path, path), external=external, durable=False)
    return path


def in_memory(model: ir.Model) -> onnx.ModelProto:
    """The model with all its weights."""
    return ir_conversion.to_proto(model, lambda tensor: False)[0]


@contextlib.contextmanager
def _as_user_error(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OnnxfixError(f"cannot write {path}: {error.strerror or error}") from error


@contextlib.contextmanager
def _create(path: Path, durable: bool = True) -> Iterator[IO[bytes]]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file, _synced(file) if durable else contextlib.nullcontext():
        yield file


@contextlib.contextmanager
def _synced(file: IO[bytes]) -> Iterator[None]:
    """Sync the file before it is renamed, or a power cut could leave an empty file under the new name.

    A thread syncs while the file is still being written, which shortens the final wait.
    """
    written = threading.Event()

    def sync_periodically() -> None:
        while not written.wait(_SYNC_SECONDS):
            os.fsync(file.fileno())

    with ThreadPoolExecutor(1) as pool:
        syncing = pool.submit(sync_periodically)
        try:
            yield
        finally:
            written.set()
        syncing.result()  # the system reports a failed write only once
    file.flush()
    os.fsync(file.fileno())


def _is_free_for(content: Path, place: Path) -> bool:
    if not os.path.lexists(place):
        return True
    return place.is_file() and not place.is_symlink() and filecmp.cmp(content, place, shallow=False)


def _copy(source: Source, staged: Staged, durable: bool = True) -> bool:
    """Copy the source byte for byte, unless the format differs or its data files' names are taken."""
    home = staged.destination.parent
    if source.file is None or source.faults or source.format != format_of(staged.path):
        return False
    for location, data in source.data_files.items():
        if Path(location) == Path(staged.path.name) or not _is_free_for(data.path, home / location):
            return False
    copies = {Path(staged.path.name): source.file} | {Path(name): data for name, data in source.data_files.items()}
    for name, data in copies.items():
        with _create(staged.path.parent / name, durable) as sink:
            data.copy_to(sink, 0, data.size)
    return True


def _write(model: ir.Model, staged: Staged, *, external: bool, durable: bool = True) -> None:
    proto, held = ir_conversion.to_proto(model, lambda tensor: tensor.nbytes >= _INLINE_BYTES)
    tensors = protos.tensors(protos.scopes(proto)) if held else ()
    stubs = [(tensor, held[index]) for tensor in tensors if (index := ir_conversion.stub_index(tensor)) is not None]
    if stubs and (external or proto.ByteSize() + wire.size(held) + _HEADROOM > PROTOBUF_LIMIT):
        _write_data_file(stubs, staged, durable)
        stubs = []
    marker = os.urandom(16)
    for index, (stub, _) in enumerate(stubs):
        stub.ClearField("data_location")
        stub.ClearField("external_data")
        stub.raw_data = marker + index.to_bytes(8)
    pieces = with_weights(proto.SerializeToString(), marker, [tensor for _, tensor in stubs])
    if (form := format_of(staged.path)) != BINARY:
        whole = onnx.ModelProto.FromString(b"".join(p if isinstance(p, bytes) else p.tobytes() for p in pieces))
        if form == "onnxtxt" and (lost := _lost_in_onnxtxt(whole)):
            raise OnnxfixError(f"cannot write {staged.destination}: its format has no {lost}. Use .onnx or .textproto")
        with warnings.catch_warnings(action="ignore"):
            pieces = [onnx.serialization.registry.get(form).serialize_proto(whole)]
    with _create(staged.path, durable) as sink:
        for piece in pieces:
            _write_piece(piece, sink)


def _lost_in_onnxtxt(model: onnx.ModelProto) -> str | None:
    scopes = protos.scopes(model)
    graphs = [scope for scope in scopes if isinstance(scope, onnx.GraphProto)]
    infos = [info for graph in graphs for info in (*graph.input, *graph.output, *graph.value_info)]
    parts: list[Any] = [*graphs, *infos, *protos.tensors(scopes), *(node for scope in scopes for node in scope.node)]
    if model.training_info or any(True for _ in protos.sparse_parts(scopes)):
        return "sparse tensors or training graphs"
    return "doc strings or metadata in a graph" if any(p.doc_string or p.metadata_props for p in parts) else None


def with_weights(serialized: bytes, marker: bytes, tensors: ir_conversion.Tensors) -> list[wire.Piece]:
    """The serialized model, with each `raw_data` of `marker` and an index replaced by that tensor."""

    def fill(start: int, end: int) -> list[wire.Piece]:
        raw = next(part for part in wire.fields(serialized, start, end) if part.number == wire.RAW_DATA)
        tensor = tensors[int.from_bytes(serialized[raw.end - 8 : raw.end])]
        return [serialized[start : raw.start], *wire.delimited(wire.RAW_DATA, [tensor]), serialized[raw.end : end]]

    return wire.edit_tensors(serialized, lambda start, end: serialized.find(marker, start, end) >= 0, fill)


def _write_piece(piece: wire.Piece, sink: IO[bytes]) -> None:
    if isinstance(piece, bytes):
        sink.write(piece)
    elif isinstance(piece, ir.LazyTensor):
        piece.tofile(sink)
    else:
        sink.write(piece.tobytes())


def _write_data_file(stubs: list[tuple[onnx.TensorProto, ir.TensorProtocol]], staged: Staged, durable: bool) -> None:
    scratch = staged.path.with_name(f"{STAGING_PREFIX}data")
    offsets = []
    with _create(scratch, durable) as sink:
        for _, tensor in stubs:
            if tensor.nbytes >= _ALIGNED_BYTES:
                sink.write(bytes(-sink.tell() % _ALIGNMENT))
            offsets.append(sink.tell())
            _write_piece(tensor, sink)
    # An existing data file may belong to the source, another model or an earlier result, so choose a free name.
    stem = staged.path.name.encode(errors="replace").decode().replace("?", "_")  # a location is UTF-8
    names = (f"{stem}{f'.{n}' if n else ''}.data" for n in itertools.count())
    location = next(name for name in names if _is_free_for(scratch, staged.destination.parent / name))
    scratch.replace(scratch.with_name(location))
    for (stub, tensor), offset in zip(stubs, offsets, strict=True):
        ir_conversion.point_to(stub, location=location, offset=offset, length=tensor.nbytes)

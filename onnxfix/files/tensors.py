"""Lazy tensors, whose data is read when it is first needed."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxfix.errors import OnnxfixError, Unsupported

_CHUNK_BYTES = 256 << 10  # fits the processor's cache
_LARGEST_DENSE_BYTES = 2 << 30


@dataclass(frozen=True)
class DataFile:
    """A file with the size and time that it had when the model was read. Reading it fails if those have changed."""

    path: Path
    size: int
    modified: int

    @classmethod
    def at(cls, path: Path) -> "DataFile":
        status = path.stat()
        return cls(path.absolute(), status.st_size, status.st_mtime_ns)

    @property
    def is_linked(self) -> bool:
        return self.path.is_symlink() or self.path.stat().st_nlink > 1

    def open(self) -> IO[bytes]:
        try:
            file = self.path.open("rb")
        except OSError as error:
            raise OnnxfixError(f"cannot read {self.path}: {error.strerror}") from error
        status = os.fstat(file.fileno())
        if (status.st_size, status.st_mtime_ns) != (self.size, self.modified):
            file.close()
            raise OnnxfixError(f"{self.path} has changed since the model was read; read it again")
        return file

    def copy_to(self, sink: IO[bytes], offset: int, length: int) -> None:
        with self.open() as file:
            file.seek(offset)
            while length:
                chunk = file.read(min(length, _CHUNK_BYTES))
                if not chunk:
                    raise OnnxfixError(f"{self.path} was cut short while it was being read")
                sink.write(chunk)
                length -= len(chunk)


class FileTensor(ir.LazyTensor):
    """Raw bytes in a file: an external data file, or the model file itself."""

    def __init__(self, file: DataFile, offset: int, dtype: ir.DataType, shape: ir.Shape) -> None:
        super().__init__(self._read, dtype, shape)
        self._file, self._offset = file, offset

    def _read(self) -> ir.TensorProtocol:
        if self.dtype.bitwidth >= 8:
            return ir.Tensor(np.frombuffer(self.tobytes(), self.dtype.numpy()).reshape(self.shape.numpy()))
        packed = onnx.TensorProto(data_type=self.dtype, dims=self.shape.numpy(), raw_data=self.tobytes())
        return ir.serde.TensorProtoTensor(packed)

    def tobytes(self) -> bytes:
        with self._file.open() as file:
            file.seek(self._offset)
            return file.read(self.nbytes)

    def tofile(self, file: Any) -> None:
        self._file.copy_to(file, self._offset, self.nbytes)


class SparseTensor(ir.LazyTensor):
    """A sparse tensor that passes read as a dense one, and that is written back as sparse."""

    def __init__(self, proto: onnx.SparseTensorProto) -> None:
        super().__init__(self._densify, ir.DataType(proto.values.data_type), ir.Shape(proto.dims))
        self.proto = onnx.SparseTensorProto()
        self.proto.CopyFrom(proto)

    def _densify(self) -> ir.TensorProtocol:
        if self.nbytes > _LARGEST_DENSE_BYTES:
            raise Unsupported("its sparse weight is too large to make dense")
        dense = np.zeros(self.shape.numpy(), self.dtype.numpy())
        values, indices = (onnx.numpy_helper.to_array(part) for part in (self.proto.values, self.proto.indices))
        if indices.ndim == 2:
            dense[tuple(indices.T)] = values
        else:
            dense.flat[indices] = values
        return ir.Tensor(dense)

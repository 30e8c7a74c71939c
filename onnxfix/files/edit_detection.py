"""Tells whether a model in memory has been edited."""

import hashlib
import os

import onnx_ir as ir

from onnxfix.errors import OnnxfixError
from onnxfix.files import ir_conversion
from onnxfix.files.reading import LEFT_ON_DISK_BYTES, ModelLike, read


class Snapshot:
    def __init__(self, model: ModelLike, data_root: str | os.PathLike[str] | None) -> None:
        self.model, self._data_root = model, data_root
        self._digest, self._lazy = self._take()

    def is_outdated(self) -> bool:
        digest, lazy = self._take()
        return digest is None or digest != self._digest or list(map(id, lazy)) != list(map(id, self._lazy))

    def _take(self) -> tuple[bytes | None, ir_conversion.Tensors]:
        """A digest of the model, and the lazy tensors that it leaves out.

        A lazy tensor cannot be edited in place, so comparing its identity is enough.
        """
        try:
            if isinstance(self.model, ir.Model):
                proto, held = ir_conversion.to_proto(self.model, lambda t: _is_lazy(t) or t.nbytes > LEFT_ON_DISK_BYTES)
                skeleton, lazy = proto.SerializeToString(), list(filter(_is_lazy, held))
                weights = [tensor for tensor in held if not _is_lazy(tensor)]
            else:
                source = read(self.model, self._data_root)
                skeleton, lazy, weights = source.skeleton, [], source.held()
            digest = hashlib.sha256(skeleton)
            for tensor in weights:
                digest.update(tensor.tobytes())
        except OnnxfixError:  # saving it will say why it cannot be read
            return None, []
        return digest.digest(), lazy


def _is_lazy(tensor: ir.TensorProtocol) -> bool:
    return isinstance(tensor, ir.LazyTensor | ir.ExternalTensor)

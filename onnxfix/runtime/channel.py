"""Messages between onnxfix and its worker. The two may have different NumPy versions, so arrays travel as bytes."""

import pickle
from typing import IO, Any

import numpy as np


class _Pickler(pickle.Pickler):
    def persistent_id(self, item: object) -> object:
        if not isinstance(item, np.ndarray | np.generic):
            return None
        array = np.asarray(item)
        if array.dtype.kind in "OU":
            return "O", array.shape, array.ravel().tolist()
        return array.dtype.str, array.shape, array.tobytes()


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, key: Any) -> object:
        dtype, shape, data = key
        flat = np.array(data, dtype=object) if dtype == "O" else np.frombuffer(data, dtype).copy()
        return flat.reshape(shape)


def send(stream: IO[bytes], message: object) -> None:
    _Pickler(stream, protocol=4).dump(message)
    stream.flush()


def receive(stream: IO[bytes]) -> Any:
    return _Unpickler(stream).load()

"""Messages between onnxfix and a child process. Their NumPy versions may differ, so arrays travel as bytes.

The child may be as old as Python 3.8.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable
from typing import IO, Any

import numpy as np


class _Pickler(pickle.Pickler):
    def persistent_id(self, item: object) -> object:
        if not isinstance(item, (np.ndarray, np.generic)):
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
    pickler = _Pickler(stream, protocol=4)
    pickler.fast = True  # the memo would keep a second copy of every array alive, on both sides
    pickler.dump(message)
    stream.flush()


def receive(stream: IO[bytes]) -> Any:
    return _Unpickler(stream).load()


def serve(*calls: Callable[..., Any]) -> None:
    """In the child: answer calls by name until the parent goes away."""
    by_name = {call.__name__: call for call in calls}
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # whatever else reads or prints must not touch the messages
    os.dup2(2, 1)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with contextlib.suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        while True:
            name, arguments = receive(requests)
            try:
                reply = True, by_name[name](**arguments)
            except Exception as error:
                reply = False, str(error) or repr(error)
            send(replies, reply)


def _exit_with_parent() -> None:
    """Exit when the parent does, since a killed parent cannot stop a busy child."""
    if sys.platform == "win32":  # getppid never changes there, and may name a virtual environment's launcher
        import _winapi

        parent = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, int(os.environ["ONNXFIX_PARENT"]))
        _winapi.WaitForSingleObject(parent, _winapi.INFINITE)
    else:
        parent = os.getppid()
        while os.getppid() == parent:
            time.sleep(0.2)
    os._exit(1)

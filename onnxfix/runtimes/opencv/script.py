"""Runs a model in OpenCV. This file runs in OpenCV's own environment."""

from __future__ import annotations

from typing import Any

import cv2
import numpy as np

VERSION = cv2.__version__
_HAS_ONLY_FLOATS = VERSION.startswith("4.")


def run(model_path: str, inputs: dict[str, Any], output_names: list[str]) -> list[Any]:
    net = cv2.dnn.readNetFromONNX(model_path)
    if not _HAS_ONLY_FLOATS and net.empty():  # OpenCV 5 says why only when the net is used
        net.setInput(np.zeros(1, np.float32))
    for name, array in inputs.items():
        given = np.atleast_1d(array.astype(np.float32)) if _HAS_ONLY_FLOATS else array
        net.setInput(cv2.Mat(given, wrap_channels=False), name)  # or else a last axis would be read as channels
    return [np.empty(0) if output is None else output for output in net.forward(output_names)]

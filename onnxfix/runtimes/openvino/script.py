"""Runs a model in OpenVINO's CPU plugin. This file runs in OpenVINO's own environment."""

from __future__ import annotations

import sys
from typing import Any

sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # so that importing it fails, if it is installed

import openvino as ov  # noqa: E402

VERSION = ov.__version__.partition("-")[0]
_CORE = ov.Core()
# By default the plugin quantizes activations and the KV cache, and computes in bfloat16 on some CPUs.
_EXACT = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0", "KV_CACHE_PRECISION": "f32"}


def run(model_path: str, inputs: dict[str, Any]) -> list[Any]:
    model = _CORE.read_model(model_path)
    # An unused input may be dropped, and one that is returned as it is may lose its name.
    arrays = [
        next((inputs[name] for name in port.names if name in inputs), by_position)
        for port, by_position in zip(model.inputs, inputs.values())
    ]
    try:
        compiled = _CORE.compile_model(model, "CPU", _EXACT)
    except RuntimeError:  # sizes are fixed only where needed, since that changes what GroupQueryAttention means
        model.reshape({index: ov.PartialShape(list(array.shape)) for index, array in enumerate(arrays)})
        compiled = _CORE.compile_model(model, "CPU", _EXACT)
    return list(compiled(arrays).to_tuple())

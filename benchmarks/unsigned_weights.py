"""What `unsigned-weights` costs: the CPU time of each repaired model as a multiple of its original's, on one thread.

usage: python -m benchmarks.unsigned_weights MODEL.onnx...

Beside each model lies MODEL.npz, with its inputs as `in:NAME`. A stack of quantized convolutions is always timed too.
"""

import statistics
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

import onnxfix

_TURNS, _LAYERS, _CHANNELS = 31, 4, 64

Feeds = dict[str, np.ndarray]


def convolutions() -> tuple[onnx.ModelProto, Feeds]:
    layers = " ".join(f"x{i + 1} = QLinearConv<pads = [1, 1, 1, 1]>(x{i}, s, z, w, s, u, s, z)" for i in range(_LAYERS))
    image = f"uint8[1, {_CHANNELS}, 56, 56]"
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 13]> g ({image} x0) => ({image} x{_LAYERS})'
        f"<float s = {{0.001}}, uint8 z = {{128}}, int8 u = {{0}}> {{ {layers} }}"
    )
    rng = np.random.default_rng(0)
    filters = rng.integers(-127, 128, (_CHANNELS, _CHANNELS, 3, 3), np.int8)
    model.graph.initializer.append(onnx.numpy_helper.from_array(filters, "w"))
    return model, {"x0": rng.integers(0, 256, (1, _CHANNELS, 56, 56), np.uint8)}


def ratio(model: onnx.ModelProto, feeds: Feeds) -> float:
    """The median over turns in which both run, so that a busy machine slows both alike."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    pair = model, onnxfix.repair(model, target="cpu", verify=False).model
    original, repaired = (ort.InferenceSession(one.SerializeToString(), options) for one in pair)

    def seconds(session: ort.InferenceSession) -> float:
        start = time.process_time()
        session.run(None, feeds)
        return time.process_time() - start

    return statistics.median(seconds(repaired) / seconds(original) for _ in range(_TURNS))


def main(paths: list[Path]) -> None:
    print(f"{_LAYERS} convolutions of {_CHANNELS} channels: {ratio(*convolutions()):.2f}")
    for path in paths:
        with np.load(path.with_suffix(".npz")) as arrays:
            feeds = {key[3:]: arrays[key] for key in arrays if key.startswith("in:")}
        print(f"{path.name}: {ratio(onnx.load(path), feeds):.2f} on {[list(x.shape) for x in feeds.values()]}")


if __name__ == "__main__":
    main([Path(name) for name in sys.argv[1:]])

"""The price of a repair on the CPU: a Llama of opset 23, repaired, against its original and its export at opset 18.

usage: python -m benchmarks.llama OPSET_23.onnx OPSET_18.onnx [TARGET]

`benchmarks.llama_export` writes such a pair. All three run in the installed ONNX Runtime, which has to know opset 23.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime as ort

import onnxfix

LENGTHS, TURNS = (16, 128, 512), 15


def session(path):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def timed(model, tokens):
    """The process's CPU time, and the logits. Any further input is a mask."""
    first, *others = (info.name for info in model.get_inputs())
    feed = {first: tokens} | dict.fromkeys(others, np.ones_like(tokens))
    start = time.process_time()
    logits = model.run(None, feed)[0]
    return time.process_time() - start, logits


def main(original, older, target="cpu@1.20"):
    with tempfile.TemporaryDirectory() as folder:
        repaired = onnxfix.repair(original, target=target, verify=False).save(Path(folder) / "repaired.onnx")
        models = [session(path) for path in (repaired, original, older)]
    for length in LENGTHS:
        tokens = np.random.default_rng(0).integers(1, 50, (1, length))
        logits = [timed(model, tokens)[1] for model in models]
        np.testing.assert_allclose(logits[0], logits[1], atol=1e-4)
        seconds = np.array([[timed(model, tokens)[0] for model in models] for _ in range(TURNS)])
        _, to_original, to_older = np.median(seconds[:, :1] / seconds, axis=0)
        print(
            f"{length} tokens: {np.median(seconds[:, 0]) * 1000:.3g} ms, "
            f"{to_original:.2f} times the original (bar 1.1), {to_older:.2f} times opset 18 (bar 1)"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])

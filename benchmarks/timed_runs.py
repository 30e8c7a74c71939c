"""Prints a model's median latency in ms. It needs only ONNX Runtime and NumPy, so that it runs in any release.

usage: python timed_runs.py MODEL INPUTS.npz cuda|cuda-graph|cpu
"""

import statistics
import sys
import time

import numpy as np
import onnxruntime as ort

WARM_UP_RUNS, FEWEST_RUNS, SECONDS = 3, 5, 0.35


def open_session(model, mode):
    if mode == "cpu":
        return ort.InferenceSession(model, providers=["CPUExecutionProvider"])
    options = {"enable_cuda_graph": int(mode == "cuda-graph")}
    session = ort.InferenceSession(model, providers=[("CUDAExecutionProvider", options)])
    if "CUDAExecutionProvider" not in session.get_providers():
        sys.exit("the CUDA provider did not start")
    session.disable_fallback()
    return session


def main(model, inputs, mode):
    ort.set_default_logger_severity(3)
    device, feed = mode.removesuffix("-graph"), dict(np.load(inputs))
    plain = open_session(model, device)
    feed = {info.name: feed[info.name] for info in plain.get_inputs()}
    outputs = dict(zip((info.name for info in plain.get_outputs()), plain.run(None, feed), strict=True))
    session = plain if mode == device else open_session(model, mode)
    # A captured graph needs its inputs and outputs to stay at their addresses.
    held = {name: ort.OrtValue.ortvalue_from_numpy(array, device) for name, array in (feed | outputs).items()}
    binding = session.io_binding()
    for name, value in held.items():
        (binding.bind_ortvalue_input if name in feed else binding.bind_ortvalue_output)(name, value)

    def run():
        start = time.perf_counter()
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        return time.perf_counter() - start

    for _ in range(WARM_UP_RUNS):
        run()
    times = []
    while len(times) < FEWEST_RUNS or sum(times) < SECONDS:
        times.append(run())
    print(f"{statistics.median(times) * 1000:.3g}")


if __name__ == "__main__":
    main(*sys.argv[1:])

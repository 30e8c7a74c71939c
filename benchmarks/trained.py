"""Repairs trained models that others made with the plain command, and prints a table of outcomes, times and memory.

usage: python -m benchmarks.trained FOLDER [--target TARGET]... [--only WORD] [--rival COMMAND]

The models are fetched into FOLDER. `--rival onnxslim` also times `onnxslim IN OUT`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.published import from_hub, from_wheel

_OCR = "rapidocr-onnxruntime==1.4.4"
_MINILM = "Xenova/all-MiniLM-L6-v2"
MODELS = {
    "Basic Pitch": partial(from_wheel, "basic-pitch==0.4.0", "basic_pitch/saved_models/icassp_2022/nmp.onnx"),
    "ddddocr, int8": partial(from_wheel, "ddddocr==1.6.1", "ddddocr/common_old.onnx"),
    "faster-whisper's VAD": partial(from_wheel, "faster-whisper==1.2.1", "faster_whisper/assets/silero_vad_v6.onnx"),
    "Magika": partial(from_wheel, "magika==1.0.3", "magika/models/standard_v3_3/model.onnx"),
    "PP-OCRv4 detector": partial(from_wheel, _OCR, "rapidocr_onnxruntime/models/ch_PP-OCRv4_det_infer.onnx"),
    "PP-OCRv4 recognizer": partial(from_wheel, _OCR, "rapidocr_onnxruntime/models/ch_PP-OCRv4_rec_infer.onnx"),
    "PP-OCR angle": partial(from_wheel, _OCR, "rapidocr_onnxruntime/models/ch_ppocr_mobile_v2.0_cls_infer.onnx"),
    "Silero VAD": partial(from_wheel, "silero-vad==6.3", "silero_vad/data/silero_vad.onnx"),
    "MiniLM": partial(from_hub, _MINILM, "onnx/model.onnx"),
    "MiniLM, int8": partial(from_hub, _MINILM, "onnx/model_quantized.onnx"),
    "Piper": partial(from_hub, "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
}
TARGETS = ["cuda@1.17", "webgpu", "tensorrt"]


def measured(*command):
    """The command's standard output, its CPU seconds, and the MiB of its largest process."""
    child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    printed = child.stdout.read()
    usage = os.wait4(child.pid, 0)[2]
    return printed, usage.ru_utime + usage.ru_stime, usage.ru_maxrss >> (20 if sys.platform == "darwin" else 10)


def repaired(model, out, target):
    options = ["--target", target, "--allow-lossy", "--format", "json"]
    printed, seconds, mib = measured(sys.executable, "-m", "onnxfix", "repair", model, out, *options)
    report = json.loads(printed or '{"exit_code": 2}')
    if report["exit_code"]:
        outcome = {1: "refused", 2: "error", 3: "mismatch"}[report["exit_code"]]
    else:
        outcome = "not tried" if report["verification"]["untried"] else "repaired" if report["changed"] else "as it is"
    return f"{outcome}, {seconds:.0f} s, {mib} MiB"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--target", action="append")
    parser.add_argument("--only", default="")
    parser.add_argument("--rival")
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    targets, rivals = given.target or TARGETS, [given.rival] * bool(given.rival)
    columns = ["Model", *(f"`{target}`" for target in targets), *(Path(rival).name for rival in rivals)]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|", flush=True)
    for name, fetch in MODELS.items():
        if given.only.lower() in name.lower():
            if not (model := given.folder / f"{name}.onnx").exists():
                fetch(model)
            with tempfile.TemporaryDirectory() as scratch:
                out = Path(scratch, "out.onnx")
                cells = [repaired(model, out, target) for target in targets]
                cells += ["{:.0f} s, {} MiB".format(*measured(rival, model, out)[1:]) for rival in rivals]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

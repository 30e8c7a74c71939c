"""Compares the predicted number of copies with a real CUDA session's, on the null device.

usage: python -m benchmarks.placement [--release VERSION] [--generated COUNT] [MODEL]...

Each model that loads counts as it is, and again as repaired for cuda-graph if that changes it.
"""

import argparse
import collections
import sys
import tempfile
from pathlib import Path

import onnx

import onnxfix
from benchmarks.generated import generate
from onnxfix.runtimes import RunFailure
from onnxfix.runtimes.ort.process import OrtProcess
from onnxfix.runtimes.ort.wheels import install_release, on_null_device


def counts(path, runner, folder):
    """Pairs of a prediction and a session's count."""
    result = onnxfix.repair(path, f"cuda-graph@{runner.version}", verify=False)
    stages = [("as it is", path, result.copies_before)]
    if result.changed:
        stages.append(("repaired", result.save(folder / "repaired.onnx"), result.copies_after))
    has_saved_copies = any(
        finding.kind == "saved-optimized" and "copies" in finding.message for finding in result.fixed
    )
    for stage, model, predicted in stages[has_saved_copies:]:
        try:
            yield stage, len(predicted), runner.place(model, "cuda").copies
        except RunFailure:
            continue


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--release", default="1.23.2")
    parser.add_argument("--generated", type=int, default=0)
    given, tally = parser.parse_args(), collections.Counter()
    with (
        tempfile.TemporaryDirectory() as name,
        OrtProcess(on_null_device(install_release(given.release, print))) as runner,
    ):
        folder = Path(name)
        generated = [folder / f"seed-{seed}.onnx" for seed in range(given.generated)]
        for seed, path in enumerate(generated):
            onnx.save(generate(seed).model, path)
        for path in (*given.models, *generated):
            for stage, predicted, real in counts(path, runner, folder):
                tally.update(all=1, copying=real > 0, exact=predicted == real, missed=real > 0 and not predicted)
                if predicted != real:
                    print(f"{path.name}, {stage}: predicted {predicted}, found {real}", flush=True)
    exact, total, copying, missed = (tally[key] for key in ("exact", "all", "copying", "missed"))
    print(f'{exact} of {total} exact ({exact / total:.1%}); {copying} have copies; "none" was wrong for {missed}')
    return bool(tally["missed"])


if __name__ == "__main__":
    sys.exit(main())

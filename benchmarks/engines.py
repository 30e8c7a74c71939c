"""Builds TensorRT engines for ONNX's node tests: as they are, after Polygraphy's constant folding, and after onnxfix.

usage: python -m benchmarks.engines [--every N] [--only WORD] [--verbose]

It needs polygraphy installed, and fetches TensorRT for RTX. A model is healthy if its engine builds, and if it gives
the expected outputs on ONNX Runtime's CPU provider. No engine runs.
"""

import argparse
import collections
import contextlib
import sys
import tempfile
from pathlib import Path

import onnx
from polygraphy.backend.onnx import fold_constants
from polygraphy.logger import G_LOGGER

import onnxfix
from benchmarks.conformance import cases, same, with_stored_parameters
from onnxfix.runtimes import RunFailure, outputs_of
from onnxfix.runtimes.ort.process import OrtProcess
from onnxfix.runtimes.tensorrt import installation, table


def folded(model):
    """What `polygraphy surgeon sanitize --fold-constants` does. It claims nothing."""
    with contextlib.suppress(Exception):
        return fold_constants(model), False
    return model, False


def repaired(model, target):
    result = onnxfix.repair(model, [target, "cpu"], verify=False, allow_lossy=True)
    return result.model, result.ok and target == "tensorrt"


TOOLS = {
    "Polygraphy's constant folding": folded,
    "onnxfix --target onnx": lambda model: repaired(model, "onnx"),
    "onnxfix --target tensorrt": lambda model: repaired(model, "tensorrt"),
}


def fault(builder, runner, path, feed, expected):
    try:
        builder.build(path, feed, feed)
        outputs = outputs_of(runner.run(path, [feed])[0])
    except RunFailure as failure:
        return str(failure)[:160]
    return None if len(outputs) == len(expected) and all(map(same, outputs, expected)) else "wrong numbers"


def score(chosen, builder, runner, path, verbose):
    tallies = {tool: collections.Counter() for tool in TOOLS}
    for name, model, feed, expected in chosen:
        original, faults = with_stored_parameters(model, feed).SerializeToString(), {}
        results = {tool: mend(onnx.load_from_string(original)) for tool, mend in TOOLS.items()}
        for content in {original, *(result.SerializeToString() for result, _ in results.values())}:
            path.write_bytes(content)
            faults[content] = fault(builder, runner, path, feed, expected)
        for tool, (result, is_claimed) in results.items():
            was, now = bool(faults[original]), faults[result.SerializeToString()]
            counts = {"repaired": was and not now, "false": now and is_claimed, "harmed": now and not was}
            tallies[tool].update({key: int(bool(holds)) for key, holds in counts.items()}, broken=int(was))
            if counts["false"] or counts["harmed"] or (now and verbose):
                print(f"{tool}: {name}: {now}")
    return tallies


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--every", type=int, default=1, help="take every Nth test")
    parser.add_argument("--only", default="")
    parser.add_argument("--verbose", action="store_true")
    given = parser.parse_args()
    G_LOGGER.module_severity = G_LOGGER.CRITICAL
    chosen = [case for case in cases() if given.only in case[0]][:: given.every]
    builder = installation.EngineBuilder(installation.install(table.version(), print))
    with builder, OrtProcess() as runner, tempfile.TemporaryDirectory() as folder:
        tallies = score(chosen, builder, runner, Path(folder, "model.onnx"), given.verbose)
    for tool, tally in tallies.items():
        print(
            f"{tool}: repaired {tally['repaired']} of {tally['broken']} broken "
            f"({tally['repaired'] / max(1, tally['broken']):.1%}) among {len(chosen)}; "
            f"{tally['false']} false claims, {tally['harmed']} harmed"
        )
    ours = tallies["onnxfix --target tensorrt"]
    return bool(ours["false"] or ours["harmed"])


if __name__ == "__main__":
    sys.exit(main())

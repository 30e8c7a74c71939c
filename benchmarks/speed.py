"""Time and memory, each as a ratio within one run.

usage: python -m benchmarks.speed weights | nodes | huge | rivals MODEL... | batch FOLDER | latency FOLDER

`rivals` needs onnxslim, onnxsim and polygraphy installed.
"""

import compileall
import contextlib
import itertools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path
from typing import NamedTuple

ONNXFIX = [sys.executable, "-m", "onnxfix"]
ROOT = Path(__file__).parent.parent
TINY = ROOT / "fixtures" / "cases" / "ir_version_too_new.onnx"
REWRITES = {"Hardmax": "cuda@1.17", "LayerNormalization": "onnx@13"}
ROUND_TRIP = "import onnx_ir as ir, sys; ir.save(ir.load(sys.argv[1]), sys.argv[2])"
REPEATS = 3
TURNS = 30
SLOW = 1.2


class Cost(NamedTuple):
    seconds: float
    mib: float
    busy: float  # seconds of CPU time

    def __str__(self):
        return f"{self.seconds:.2f} s, {self.mib:.0f} MiB"


def once(command, cwd, accepted):
    start = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), cwd=cwd, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in accepted:
        raise RuntimeError(f"{command} exited with {process.returncode}")
    return Cost(time.perf_counter() - start, usage.ru_maxrss / 1024, usage.ru_utime + usage.ru_stime)


def medians(commands, outputs):
    """The median cost of each command, taking turns. Each starts with `outputs` empty and nothing left to flush."""
    costs = {name: [] for name in commands}
    for _ in range(REPEATS):
        for name, command in commands.items():
            shutil.rmtree(outputs, ignore_errors=True)
            outputs.mkdir()
            os.sync()
            accepted = (0, 1) if "onnxfix" in command else (0,)  # 1: findings remain
            costs[name].append(once(command, outputs, accepted))  # some tools leave files where they run
    return {name: Cost(*map(statistics.median, zip(*runs, strict=True))) for name, runs in costs.items()}


def side_by_side(commands, outputs):
    costs = medians(commands, outputs)
    for name, cost in costs.items():
        print(f"  {name:28} {cost}")
    return costs


def make(what, *arguments):
    """In another process: a child's peak memory counts its parent's at the fork."""
    subprocess.run([sys.executable, "-m", "benchmarks.models", what, *map(str, arguments)], check=True)


def repair(source, out):
    return [*ONNXFIX, "repair", "--no-verify", source, out / "out.onnx"]


def weights(folder, out):
    make("wide", big := folder / "big.onnx", 16)
    copy = [
        sys.executable,
        "-c",
        "import onnx, sys; onnx.save(onnx.load(sys.argv[1]), sys.argv[2])",
        big,
        out / "copy.onnx",
    ]
    costs = side_by_side(
        {
            "repair": repair(big, out),
            "onnx.load + onnx.save": copy,
            "check": [*ONNXFIX, "check", big],
            "check, tiny model": [*ONNXFIX, "check", TINY],
        },
        out,
    )
    print(
        f"repair / onnx: {costs['repair'].seconds / costs['onnx.load + onnx.save'].seconds:.2f} (bar 0.5, and 250 MiB)"
    )
    print(f"check / tiny: {costs['check'].seconds / costs['check, tiny model'].seconds:.2f} (bar 1.5)")


def nodes(folder, out):
    """Whole processes, and CPU time, which depends less on what else the machine does."""
    print(f"{'':40} {'10x the nodes':>14} {'less the start':>15} {'against onnx-ir':>16}   (bars 12, 12 and 4)")
    for shape, (op, target) in itertools.product(("chain", "weighted", "fan"), REWRITES.items()):
        paths = [folder / f"{count}.onnx" for count in (40, 4_000, 40_000)]
        for path in paths:
            make(shape, path, path.stem, op)
        commands = {path.stem: [*repair(path, out), "--target", target] for path in paths}
        commands["onnx-ir"] = [sys.executable, "-c", ROUND_TRIP, paths[-1], out / "copy.onnx"]
        start, small, large, theirs = (cost.busy for cost in medians(commands, out).values())
        growth = (large - start) / (small - start)
        print(f"{f'{shape}, {op}':40} {large / small:14.1f} {growth:15.1f} {large / theirs:16.1f}", flush=True)


def huge(folder, out):
    make("wide", big := folder / "big.onnx", 33)  # the fewest layers that protobuf cannot hold
    cost = once([*ONNXFIX, "repair", "--require-verified", big, out / "m.onnx"], folder, accepted=(0,))
    print(f"2.06 GiB of external weights, repaired and verified: {cost}")


def rivals(folder, out, *models):
    tools = Path(sys.executable).parent
    for model in models:
        print(model)
        result = out / "out.onnx"
        commands = {
            "onnxfix repair --no-verify": repair(model, out),
            "onnxslim": [tools / "onnxslim", model, result],
            "onnxsim": [tools / "onnxsim", model, result],
            "polygraphy surgeon sanitize": [tools / "polygraphy", "surgeon", "sanitize", model, "-o", result],
        }
        side_by_side(commands, out)


def batch(folder, out, zoo):
    one, two = side_by_side(
        {f"--jobs {n}": [*ONNXFIX, "batch", "--no-verify", "--jobs", n, zoo, out] for n in (1, 2)}, out
    ).values()
    print(f"speed-up: {one.seconds / two.seconds:.2f} (bar 1.5)")


def slowdown(paths, feed):
    """The second model's latency over the first's, on one thread: a ratio per turn, as the machine's pace drifts."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    sessions = [ort.InferenceSession(path, options, providers=["CPUExecutionProvider"]) for path in paths]
    turns = [[min(timeit.repeat(partial(s.run, None, feed), number=1)) for s in sessions] for _ in range(TURNS)]
    return statistics.median(after / before for before, after in turns)


def latency(folder, out, zoo):
    import onnxfix
    from onnxfix import files
    from onnxfix.verification.inputs.generator import Generator, Recipe
    from onnxfix.verification.model_under_test import ModelUnderTest

    ratios = {}
    for path in sorted(Path(zoo).rglob("*.onnx")):
        result = onnxfix.repair(path, verify=False)
        if any("--block-size" in (finding.reason or "") for finding in result.remaining):
            result = onnxfix.repair(path, verify=False, block_size=8)
        repaired = result.save(out / path.name)
        generator = Generator(ModelUnderTest(files.read(path), folder), {}, seed=0)
        for recipe in (Recipe(2, 16), Recipe(1, 16)):
            with contextlib.suppress(Exception):  # ONNX Runtime's errors have no common base
                ratios[path.name] = slowdown([path, repaired], generator.feed(recipe))
                break
        else:
            print(f"  {path.name}: does not run on this CPU")
    for name, ratio in ratios.items():
        if ratio > SLOW:
            print(f"  {name}: {ratio:.2f}")
    print(f"median of {len(ratios)}: {statistics.median(ratios.values()):.2f} (bar 1.05)")


def main(what="", *arguments):
    measure = {function.__name__: function for function in (weights, nodes, huge, rivals, batch, latency)}.get(what)
    if measure is None:
        sys.exit(__doc__)
    for package in ("onnxfix", "passes"):  # as an installer has done for the tools that it is compared with
        compileall.compile_dir(ROOT / package, quiet=1)
    with tempfile.TemporaryDirectory() as folder:
        measure(Path(folder), Path(folder) / "out", *(Path(path).absolute() for path in arguments))


if __name__ == "__main__":
    main(*sys.argv[1:])

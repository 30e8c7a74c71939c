"""Repairs ONNX's node tests for a runtime that is probed, and judges each result in it against the expected outputs.

usage: python -m benchmarks.probed (--target T | --runner FILE [--python ENV]) [--by-profile [FILE]] [--every N]

Parameters are stored as weights, unless --as-they-are is given. onnxfix gets each test's inputs, and never its outputs.
With --by-profile it runs nothing, and goes by that profile, or by the one that is shipped for the target.
"""

import argparse
import collections
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

import onnxfix
from benchmarks.conformance import FLOAT16_TOLERANCE, cases, same, with_stored_parameters
from onnxfix import files
from onnxfix.legality import Target
from onnxfix.options import NAMED, split
from onnxfix.runtimes import RunFailure, mats, outputs_of
from onnxfix.runtimes.pool import Pool
from onnxfix.verification.lineup import Lineup

HANG_SECONDS = 30


def fault(runner, path, feed, expected):
    try:
        if runner.runtime.has_fallback and (stranded := runner.place(path, files.read(path).load().graph).by_operator):
            return f"stranded: {stranded}"
        outputs = outputs_of(runner.run(path, [feed])[0])
    except RunFailure as failure:
        return str(failure)[:160]
    pairs = [(np.asarray(mats.like(got, want)), want) for got, want in zip(outputs, expected, strict=True)]
    share = FLOAT16_TOLERANCE if runner.rounds_float32 else 0
    return None if all(same(got, want, share) for got, want in pairs) else "wrong numbers"


def score(chosen, runner, repair, folder, verbose):
    tally = collections.Counter(broken=0)
    for name, model, feed, expected in chosen:
        onnx.save(model, original := folder / f"{name}.onnx")
        result, before = repair(original, feed), fault(runner, original, feed, expected)
        is_written = result.changed and result.exit_code != 3
        after = fault(runner, result.save(folder / f"{name}.out.onnx"), feed, expected) if is_written else before
        false_claim, harmed = bool(after and result.ok), bool(after and not before)
        tally.update(broken=bool(before), repaired=bool(before and not after), false=false_claim, harmed=harmed)
        tally.update(refused=not (after or result.ok))
        if after and (verbose or false_claim or harmed):
            print(f"{name}: {'CLAIMED OK, ' * false_claim}{'HARMED, ' * harmed}{after}", flush=True)
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("--target", "--runner", "--python"):
        parser.add_argument(name)
    parser.add_argument("--by-profile", nargs="?", const="")
    parser.add_argument("--as-they-are", action="store_true")
    parser.add_argument("--only", default="")
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--verbose", action="store_true")
    given = parser.parse_args()
    runtime = {"target": given.target, "runner": given.runner, "python": given.python}

    def repair(path, feed):
        if given.by_profile is None:
            return onnxfix.repair(path, allow_lossy=True, inputs=feed, prove=True, **runtime)
        return onnxfix.repair(path, given.by_profile or given.target, verify=False, allow_lossy=True)

    chosen = [case for case in cases() if given.only in case[0]][:: given.every]
    for _, model, feed, _ in () if given.as_they_are else chosen:
        with_stored_parameters(model, feed)
    options, checks = split(runtime | {"prove": NAMED, "timeout": HANG_SECONDS, "progress": print})
    with Pool(checks) as pool, tempfile.TemporaryDirectory() as folder:
        (runner,) = (one for one in Lineup(Target.of(options), pool).runners if one.runtime.is_probed)
        tally = score(chosen, runner, repair, Path(folder), given.verbose)
    print(
        f"{runner}: repaired {tally['repaired']} of {tally['broken']} broken "
        f"({tally['repaired'] / max(1, tally['broken']):.1%}) among {len(chosen)}; {tally['false']} false claims, "
        f"{tally['harmed']} harmed, {tally['refused']} refused although they work"
    )
    return bool(tally["harmed"] or (tally["false"] and given.by_profile is None))


if __name__ == "__main__":
    sys.exit(main())

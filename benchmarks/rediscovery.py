"""Switches the quirks off, and counts how many of their examples are repaired by experiment alone.

usage: python -m benchmarks.rediscovery [VERSION]... [--only WORD] [--every N]
"""

import argparse
import collections
from unittest import mock

from onnxfix.driver import commands
from onnxfix.files.writing import in_memory
from onnxfix.legality import RUNTIMES, Target, check
from onnxfix.legality.quirk import quirks_of
from onnxfix.options import RepairOptions, VerifyOptions
from onnxfix.recheck.__main__ import start_oracle
from onnxfix.recheck.observation import observe
from onnxfix.recheck.trial import Trial, listed_for_example
from onnxfix.runtimes.ort.tables import VERSIONS, table
from onnxfix.runtimes.pool import Pool

NEWEST = table(VERSIONS[-1]).version
PORTABLE = [provider for provider in RUNTIMES.values() if provider.is_portable]


def without_quirks():
    return mock.patch.object(check, "quirks_by_op", lambda providers: {})


def outcomes(quirks, versions):
    """Each example in the first runtime where its fault shows: the quirk, that target, and how the repair ended."""
    with Pool(VerifyOptions(prove=True)) as pool:
        runners = {(runtime, version): runtime.start(pool, version) for runtime in PORTABLE for version in versions}
        for quirk in quirks:
            model, feeds, listed = quirk.example.model(), quirk.example.feeds(), listed_for_example(quirk)
            trial = Trial(quirk, quirk.example, start_oracle(pool))
            for (provider, version), runner in runners.items():
                target = f"{provider.name}@{version}"
                if listed & Target.parse(target).strict and trial.symptom(observe(runner, model, feeds)):
                    with without_quirks():
                        pool.options = VerifyOptions(prove=True, inputs=feeds, timeout=60)
                        job, report = commands.repair_in_memory(model, RepairOptions(target=target), pool)
                    result = in_memory(job.repaired) if job.repaired else model
                    symptom = trial.symptom(observe(runner, result, feeds))
                    outcome = "found" if not report.ok else "false claim" if symptom else "repaired"
                    why = "; ".join(f"{finding.message}: {finding.reason}" for finding in report.remaining)
                    yield quirk, target, outcome, why or report.verification.summary
                    break


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("versions", nargs="*", default=["1.17.1", "1.23.2", NEWEST])
    parser.add_argument("--only", default="")
    parser.add_argument("--every", type=int, default=1)
    given = parser.parse_args()
    known = [quirk for quirk in quirks_of(*PORTABLE) if quirk.example and quirk.effect]
    chosen = [quirk for quirk in known if given.only in f"{quirk.ops} {quirk.message}"][:: given.every]
    tally = collections.Counter()
    for quirk, target, outcome, why in outcomes(chosen, given.versions):
        tally[outcome] += 1
        if outcome != "repaired":
            print(f"{outcome:12} {target:12} {quirk.message} | {why[:260]}", flush=True)
    share = tally["repaired"] / tally.total()
    print(
        f"repaired {tally['repaired']} of {tally.total()} faults ({share:.1%}); "
        f"{tally['found']} found but not repaired, {tally['false claim']} false claims"
    )


if __name__ == "__main__":
    main()

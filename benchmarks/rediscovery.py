"""Switches the quirks off, and counts how many of their examples are repaired by experiment alone.

usage: python -m benchmarks.rediscovery [VERSION]... [--only WORD] [--every N]
"""

import argparse
import collections
import contextlib
from unittest import mock

from onnxfix import commands
from onnxfix.files.writing import in_memory
from onnxfix.job import Job
from onnxfix.options import RepairOptions, VerifyOptions
from onnxfix.recheck.bench import Bench
from onnxfix.recheck.trial import Trial, listed_for_example
from onnxfix.runtime import OrtProcess, install_release
from onnxfix.runtime.pool import Pool
from onnxfix.targets import PROVIDERS, RELEASES, Target, legality, table
from onnxfix.targets.quirk import quirks_of

NEWEST = table(RELEASES[-1]).version
PORTABLE = [provider for provider in PROVIDERS.values() if provider.is_portable]


def without_quirks():
    return mock.patch.object(legality, "quirks_by_op", lambda providers: {})


def outcomes(quirks, versions):
    """Each example in the first runtime where its fault shows: the quirk, that target, and how the repair ended."""
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(Pool())
        runners = {v: stack.enter_context(OrtProcess(install_release(v))) for v in dict.fromkeys([*versions, NEWEST])}
        benches = {version: stack.enter_context(Bench(runner)) for version, runner in runners.items()}
        for quirk in quirks:
            model, feeds, listed = quirk.example.model(), quirk.example.feeds(), listed_for_example(quirk)
            trial = Trial(quirk, quirk.example, benches[NEWEST])
            for provider, version in ((provider, version) for provider in PORTABLE for version in versions):
                target = f"{provider.name}@{version}"
                if listed & Target.parse(target).strict and trial.symptom(
                    benches[version].sight(model, feeds, provider)
                ):
                    with without_quirks():
                        job = Job.run(model, RepairOptions(target=target))
                        pool.options = VerifyOptions(prove=True, inputs=feeds, timeout=60)
                        job, report = commands.repair_in_memory(job, pool)
                    result = in_memory(job.repaired) if job.repaired else model
                    symptom = trial.symptom(benches[version].sight(result, feeds, provider))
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

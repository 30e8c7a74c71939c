"""Rechecks the quirks in real releases, prints what disagrees, and exits with 1 if anything does."""

import argparse
import contextlib
import sys
from collections import Counter
from collections.abc import Iterator, Sequence

from onnxfix.errors import OnnxfixError
from onnxfix.legality import RUNTIMES, Effect, Release, Target
from onnxfix.legality.kinds import OPTIMIZER_BUG
from onnxfix.legality.quirk import Quirk, quirks_of
from onnxfix.options import NAMED, VerifyOptions
from onnxfix.recheck.trial import Outcome, Trial, Verdict, listed_for_example
from onnxfix.runtimes import Runner, Runtime, Unavailable
from onnxfix.runtimes.pool import Pool
from onnxfix.runtimes.registry import reference_runtime
from onnxfix.runtimes.versions import Version

_SHOWN = (Verdict.CURED, Verdict.THERE, Verdict.UNREPAIRED)


def recheck(
    quirks: Sequence[Quirk], release: Release, runner: Runner | None, oracle: Runner | None, *, thorough: bool = False
) -> Iterator[tuple[Quirk, Outcome]]:
    """Try each quirk's example, and variations of the examples that show an optimizer bug.

    With `thorough`, kernel faults are varied too, and every variation that shows the fault is repaired.
    """
    for quirk in quirks:
        if not (quirk.example and listed_for_example(quirk)):
            yield quirk, Outcome(Verdict.NOT_SET_OFF)
            continue
        trial = Trial(quirk, quirk.example, oracle)
        outcome = trial.outcome(release, runner)
        yield quirk, outcome
        is_fault = quirk.effect >= Effect.WRONG and not quirk.only_with
        if outcome.verdict in _SHOWN and is_fault and (thorough or quirk.kind == OPTIMIZER_BUG):
            yield from ((quirk, varied) for varied in trial.varied(release, runner, repairs=thorough))


def quirks_to_try(runtime: Runtime) -> list[Quirk]:
    """The quirks to try. A portable runtime gets all those of its product, in case it shares one unnoticed."""
    if runtime.is_portable:
        return quirks_of(*(other for other in RUNTIMES.values() if other.product == runtime.product))
    # Skip the quirks that the runtime is only presumed to share: at worst they cost a needless rewrite.
    named = ((quirk, {release.runtime for release in quirk.on}) for quirk in quirks_of(runtime))
    return [quirk for quirk, on in named if runtime.name in on and not any(RUNTIMES[name].is_portable for name in on)]


def start_oracle(pool: Pool) -> Runner | None:
    """The newest release of the reference runtime, unoptimized, if this machine can run it."""
    reference = reference_runtime()
    with contextlib.suppress(Unavailable):
        runner = reference.start(pool, reference.exact(reference.versions[-1]))
        return runner and runner.unoptimized()
    return None


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m onnxfix.recheck", description=__doc__)
    parser.add_argument("releases", nargs="+", metavar="RELEASE", help="a target, or ONNX Runtime's version: 1.17.1")
    parser.add_argument("--only", default="", metavar="WORD", help="only the quirks whose operators or message have it")
    parser.add_argument("--thorough", action="store_true", help="vary every example, and repair each variation")
    parser.add_argument("--verbose", action="store_true", help="print what agrees too")
    given = parser.parse_args(arguments)
    try:
        chosen = [
            (RUNTIMES[name], version, quirks)
            for name, version in Target.parse([name for text in given.releases for name in _names(text)]).range_ends
            if (quirks := [quirk for quirk in quirks_to_try(RUNTIMES[name]) if _has_word(quirk, given.only)])
        ]
        if not chosen:
            parser.error(f"no quirk there has the word {given.only!r}" if given.only else "there is no quirk to try")
        with Pool(VerifyOptions(prove=NAMED, progress=lambda step: print(step, file=sys.stderr))) as pool:
            return int(sum(_report(*choice, pool, given) for choice in chosen) > 0)
    except OnnxfixError as error:
        parser.error(str(error))


def _names(text: str) -> list[str]:
    """Expand a bare version to the reference runtime, and those of its product with their own kernels by then."""
    if not text.removeprefix("v")[:1].isdigit():
        return [text]
    reference = reference_runtime()
    return [
        f"{runtime.name}@{text}"
        for runtime in RUNTIMES.values()
        if runtime.product == reference.product and runtime.kernels == runtime.name
        if runtime is reference or runtime.versions[0] <= Version.parse(text)
    ]


def _has_word(quirk: Quirk, word: str) -> bool:
    return word.lower() in f"{quirk.ops} {quirk.message}".lower()


def _report(runtime: Runtime, version: str, quirks: Sequence[Quirk], pool: Pool, given: argparse.Namespace) -> int:
    """Prints a release's outcomes, and returns how many disagree."""
    name, runner = f"{runtime.name}@{version}", None
    try:
        runner = runtime.start(pool, version)
    except Unavailable as obstacle:
        if not runtime.fallback:  # only a runtime that needs a device may be unavailable
            raise OnnxfixError(f"cannot try {name}: {obstacle}") from obstacle
        print(f"cannot try {name}: {obstacle}", file=sys.stderr)
    counts: Counter[Verdict] = Counter()
    disagreements = 0
    for quirk, outcome in recheck(quirks, runtime.at(version), runner, start_oracle(pool), thorough=given.thorough):
        counts[outcome.verdict] += 1
        disagreements += outcome.disagrees
        if outcome.disagrees or given.verbose:
            print(name, *filter(None, (quirk.message, outcome.verdict.value, outcome.detail)), sep=": ", flush=True)
    print(name, *(f"{count:5} {verdict.value}" for verdict, count in counts.most_common()), sep="\n")
    return disagreements


if __name__ == "__main__":
    sys.exit(main())

"""Rechecks the quirks in real releases, prints what disagrees, and exits with 1 if anything does."""

import argparse
import sys
from collections import Counter
from collections.abc import Iterator, Sequence

from onnxfix.errors import OnnxfixError
from onnxfix.recheck.bench import Bench
from onnxfix.recheck.trial import Outcome, Trial, Verdict, listed_for_example
from onnxfix.runtime import OrtProcess, install_release
from onnxfix.targets import PROVIDERS, RELEASES, Effect, Provider, Release, Target, table
from onnxfix.targets.quirk import OPTIMIZER_BUG, Quirk, quirks_of

_SHOWN = (Verdict.CURED, Verdict.THERE, Verdict.UNREPAIRED)


def recheck(
    quirks: Sequence[Quirk], bench: Bench, newest: Bench, *, is_thorough: bool = False
) -> Iterator[tuple[Quirk, Provider, Outcome]]:
    """Each quirk on the providers that it names, and on the portable ones, where it might have gone unnoticed.

    Where a fault of the optimizer shows, its example is also varied. With `is_thorough`, so are those of kernels, and
    every variation that shows the fault is repaired.
    """
    for quirk in quirks:
        trial = Trial(quirk, quirk.example, newest) if quirk.example and listed_for_example(quirk) else None
        named = {runtime.provider for runtime in quirk.on}
        for provider in PROVIDERS.values():
            has_own_kernels = provider.is_in_ort and provider.kernels == provider.name
            # A plugin is presumed to share the others' faults, which costs a rewrite at worst.
            is_named = named == {provider.name} if provider.plugin else provider.name in named
            is_known = provider.releases[0] <= Release.parse(bench.runner.version)
            if has_own_kernels and is_known and (provider.is_portable or is_named):
                outcome = trial.outcome(bench, provider) if trial else Outcome(Verdict.NOT_SET_OFF)
                yield quirk, provider, outcome
                if trial and outcome.verdict in _SHOWN and _is_varied(quirk, is_thorough):
                    yield from ((quirk, provider, one) for one in trial.varied(bench, provider, repairs=is_thorough))


def _is_varied(quirk: Quirk, is_thorough: bool) -> bool:
    is_fault = quirk.effect >= Effect.WRONG and not quirk.only_with
    return is_fault and (is_thorough or quirk.kind == OPTIMIZER_BUG)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m onnxfix.recheck", description=__doc__)
    parser.add_argument("versions", nargs="+", metavar="VERSION", help="a release of ONNX Runtime, such as 1.17.1")
    parser.add_argument("--only", default="", metavar="WORD", help="only the quirks whose operators or message have it")
    parser.add_argument("--thorough", action="store_true", help="vary every example, and repair each variation")
    parser.add_argument("--verbose", action="store_true", help="print what agrees too")
    given = parser.parse_args(arguments)
    known = quirks_of(*(provider for provider in PROVIDERS.values() if provider.is_in_ort))
    quirks = [quirk for quirk in known if given.only.lower() in f"{quirk.ops} {quirk.message}".lower()]
    if not quirks:
        parser.error(f"no quirk has the word {given.only!r}")
    try:
        versions = [_exact(version) for version in given.versions]
        with _runner(table(RELEASES[-1]).version) as runner, Bench(runner) as newest:
            return int(sum(_report(quirks, version, newest, given) for version in versions) > 0)
    except OnnxfixError as error:
        parser.error(str(error))


def _exact(version: str) -> str:
    (_, exact), *_ = Target.parse(f"cpu@{version}").proofs
    return exact


def _runner(version: str) -> OrtProcess:
    return OrtProcess(install_release(version, lambda step: print(step, file=sys.stderr)))


def _report(quirks: Sequence[Quirk], version: str, newest: Bench, given: argparse.Namespace) -> int:
    """Prints a release's outcomes, and returns how many disagree."""
    counts: dict[Provider, Counter[str]] = {}
    disagreements = 0
    with _runner(version) as runner, Bench(runner) as bench:
        for quirk, provider, outcome in recheck(quirks, bench, newest, is_thorough=given.thorough):
            counts.setdefault(provider, Counter())[outcome.verdict.value] += 1
            disagreements += outcome.disagrees
            if outcome.disagrees or given.verbose:
                found = filter(None, (quirk.message, outcome.verdict.value, outcome.detail))
                print(f"{provider.name}@{version}", *found, sep=": ", flush=True)
    for provider, count in counts.items():
        print(f"{provider.name}@{version}", *(f"{n:5} {verdict}" for verdict, n in count.most_common()), sep="\n")
    return disagreements


if __name__ == "__main__":
    sys.exit(main())

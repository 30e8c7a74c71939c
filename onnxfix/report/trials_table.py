"""What verification tried, as the rows of a table: the runtime, what was done, and the result."""

from typing import NamedTuple

from onnxfix.legality import RUNTIMES, Release
from onnxfix.legality.target import cpu_beside
from onnxfix.report.report import Report
from onnxfix.verification.claims import NOT_DONE, Claim, Verification

HEADINGS = ("runtime", "what was done", "result")
_DONE = {
    "matched": "run",
    "placed": "create a session",
    "dry-run": "dry run",
    "built": "build an engine",
    "accepted": "give it the file",
    "emulated": "emulate float16",
}


class Row(NamedTuple):
    runtime: str
    done: str
    result: str
    holds: bool | None


def verdict(verification: Verification) -> str:
    """The verdict, with whatever the summary says beyond the claims."""
    first = next((claim.text for claim in verification.claims), None)
    preface = (verification.summary.partition(first)[0] if first else verification.summary).removesuffix("; ")
    return (
        preface
        if preface.startswith(verification.verdict)
        else ": ".join(filter(None, [verification.verdict, preface]))
    )


def rows(report: Report, verification: Verification) -> list[Row]:
    """A runtime that is no target has a row only if it failed, or if no other compared the numbers."""
    targets = set(map(Release.parse, report.before))
    claims = [
        claim for claim in verification.claims if not targets or _concerns(claim, targets) or claim.holds is False
    ]
    if not any(map(_is_run, claims)):
        beside = set(map(cpu_beside, targets))
        runs = sorted(filter(_is_run, verification.claims), key=lambda claim: not _concerns(claim, beside))
        claims = [*runs[:1], *claims]
    return list(dict.fromkeys(map(_row, claims)))


def _is_run(claim: Claim) -> bool:
    return claim.kind.startswith("matched") and not claim.result.startswith(NOT_DONE)


def _concerns(claim: Claim, releases: set[Release]) -> bool:
    if (runtime := RUNTIMES.get(claim.provider or "")) is None:
        return True
    own = {release for release in releases if release.runtime == runtime.name}
    is_about_any_release = claim.result.startswith(NOT_DONE) or runtime.is_probed or len(runtime.versions) == 1
    return bool(own) and (is_about_any_release or runtime.at(claim.release) in own)


def _row(claim: Claim) -> Row:
    done = next((words for verb, words in _DONE.items() if claim.kind.startswith(verb)), claim.kind)
    runtime = RUNTIMES.get(claim.provider or "")
    if runtime is None:
        return Row("the CPU", done, claim.text, claim.holds)
    was_tried = not claim.result.startswith(NOT_DONE) or claim.device
    name = f"{runtime.name}@{claim.release}" if runtime.product and claim.release and was_tried else runtime.name
    name = name if runtime.product else claim.release
    return Row(f"{name} ({claim.device})" if claim.device else name, done, claim.result or claim.text, claim.holds)

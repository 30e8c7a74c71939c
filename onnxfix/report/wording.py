"""The phrases and tables that every output format shares."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from onnxfix import folders
from onnxfix.findings import Finding, Status
from onnxfix.legality import RUNTIMES, Release
from onnxfix.legality.kinds import CHOSEN_OUTPUT
from onnxfix.report.next_step import next_step
from onnxfix.report.report import Report
from onnxfix.runtimes.registry import reference_runtime
from onnxfix.runtimes.versions import spans
from onnxfix.verification.claims import DeviceProfile, Verification, basis

_PLACES_SHOWN = 3
_LONGEST_NAME = 60
_VALUES = re.compile(r"\[[^][]*\]")  # shapes
_EFFECTS = {"ok": "ok", "wrong": "wrong answers", "fails": "fails"}

BINDING_ADVICE = """\
Latency is measured with the inputs already on the GPU. To get it, bind them:
  binding = session.io_binding()
  binding.bind_ortvalue_input(name, onnxruntime.OrtValue.ortvalue_from_numpy(array, "cuda", 0))  # each input
  binding.bind_output(name, "cuda")  # each output
  session.run_with_iobinding(binding)"""


def printable(text: str) -> str:
    """Escape control characters, so that a name from a model cannot control the terminal or reorder a line."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def models(reports: Sequence[Report]) -> list[Report]:
    """The reports on models. A batch also has one for each other file that it could not copy."""
    return [report for report in reports if report.command != "repair" or folders.is_model(Path(report.source))]


def tally(reports: Sequence[Report]) -> list[tuple[str, int]]:
    return Counter(report.outcome for report in models(reports)).most_common()


def uncopied(reports: Sequence[Report]) -> str:
    number = len(reports) - len(models(reports))
    return f"; {count(number, 'other file')} not copied" if number else ""


def status(state: Status, release: str) -> str:
    if state.effect == "stranded" and not RUNTIMES[Release.parse(release).runtime].has_fallback:
        return count(state.stranded, "copy node")  # without a fallback, only copy nodes can be misplaced
    return _EFFECTS.get(state.effect) or f"{count(state.stranded, 'node')} on the CPU"


def versions(names: Iterable[str]) -> str:
    """`cuda@1.16` and `cuda@1.17` as `cuda 1.16-1.17`."""
    return ", ".join(spans(map(Release.parse, names)))


def places(finding: Finding) -> str:
    names = list(dict.fromkeys(finding.where))  # the nodes that a rewrite made are named after the one they replace
    shown = [name if len(name) <= _LONGEST_NAME else f"...{name[-_LONGEST_NAME:]}" for name in names[:_PLACES_SHOWN]]
    hidden = len(names) - len(shown)
    return ", ".join(shown) + (f" and {hidden:,} more" if hidden else "")


def facts(finding: Finding, command: str) -> list[tuple[str, str]]:
    """The labelled lines under a finding's message."""
    lines = [("where", places(finding)), ("affects", versions(finding.affects) if finding.effect != "hint" else "")]
    affected = [RUNTIMES.get(Release.parse(name).runtime) for name in finding.affects]
    runtimes = [runtime for runtime in affected if runtime] or [reference_runtime()]
    lines.append((min(runtime.error_label for runtime in runtimes), finding.error))
    if finding.fix:
        loss = f" Lossy: {finding.fix.loss}." if finding.fix.lossy else ""
        passes = f" ({', '.join(finding.fix.passes)})" if finding.fix.passes else ""
        lines.append(("repair" if command == "check" else "done", f"{finding.fix.description}{loss}{passes}"))
        lines.append(("caveat", finding.fix.caveat or ""))
        if op := finding.fix.unfused:
            lines.append(("price", f"{op} loses its fused kernel, so it is slower unless the runtime fuses it again"))
    lines.append(("why not", finding.reason or ""))
    lines.append(
        ("or", f"upgrade: {runtimes[0].product} {finding.upgrade} and later need no repair" if finding.upgrade else "")
    )
    return [(name, text) for name, text in lines if text]


def by_cure(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Group the findings that share a fix, or the reason that there is none. Those that differ only in values merge."""
    groups: dict[object, dict[str, Finding]] = {}
    for finding in findings:
        cure = finding.fix, _VALUES.sub("", finding.reason or ""), finding.blocking, finding.effect == "hint"
        group = groups.setdefault(cure, {})
        if (known := group.setdefault(finding.message, finding)) is not finding:
            affects = tuple(dict.fromkeys(known.affects + finding.affects))
            group[finding.message] = replace(known, where=known.where + finding.where, affects=affects)
    return [list(group.values()) for group in groups.values()]


def badge(finding: Finding, command: str) -> str:
    if finding.fix:
        return "repairable" if command == "check" else "fixed"
    return "remains" if finding.blocking else "hint" if finding.effect == "hint" else "left"


def verification_lines(verification: Verification) -> list[tuple[str, str]]:
    lines = [("verified", verification.summary)]
    if found := verification.divergence:
        author = f", written by the pass {found.author}," if found.author else ""
        lines.append(("diverges", f"first at {found.tensor}{author} which {found.detail}"))
        if found.repro:
            lines.append(("reproducer", found.repro))
    for device in verification.devices:
        before = f"before: {_profile(device.before)}; " if device.before else ""
        title = RUNTIMES[device.runtime].title if device.runtime in RUNTIMES else device.runtime
        lines.append((title, f"{before}after: {_profile(device.after)}"))
    return lines + [("note", note) for note in verification.notes]


def _profile(profile: DeviceProfile) -> str:
    parts = [f"{count(sum(profile.stranded.values()), 'node')} on the CPU", count(profile.copies, "copy node")]
    return ", ".join(parts + ([f"{duration(profile.latency_ms)} a run"] if profile.latency_ms is not None else []))


def duration(milliseconds: float) -> str:
    """Format a duration to about three digits, without an exponent."""
    if milliseconds >= 1000:
        return f"{milliseconds / 1000:,.2f} s"
    decimals = sum(milliseconds < limit for limit in (100, 10, 1))
    return f"{milliseconds:.{decimals}f} ms"


class Column(NamedTuple):
    title: str
    release: str  # represents all the releases in the column


def columns(reports: Sequence[Report]) -> list[Column]:
    """Consecutive releases of one runtime share a column if every model has the same status in them."""
    releases = dict.fromkeys(release for report in reports for release in report.before)

    def likeness(release: str) -> object:
        return release.partition("@")[0], [(r.before.get(release), r.after.get(release)) for r in reports]

    groups = (list(group) for _, group in itertools.groupby(releases, likeness))
    return [Column(versions(group), group[0]) for group in groups]


def learned(profile: Mapping[str, Any], path: Path) -> str:
    """What `onnxfix learn` says at its end."""
    tried = {name.rpartition("-")[0] for name in profile["operators"]}
    taken = {name.rpartition("-")[0] for name, entry in profile["operators"].items() if "types" in entry}
    oldest, newest = profile["opsets"]
    text = f"{profile['runtime']} loads opsets {oldest} to {newest}, and takes {len(taken)} of {len(tried)} operators."
    text += " It gives no outputs, so no numbers were checked." * (not profile["checks_numbers"])
    text += " The time limit left the profile unfinished; run again to go on." * (not profile["complete"])
    return f"{text} Wrote {path}."


def closing(report: Report) -> str:
    """The last line: the outcome, where the model was really tried, and what to do next."""
    if report.outcome in ("error", "mismatch"):
        return " ".join(filter(None, [_outcome(report), next_step(report)]))
    worth = (report.verification and report.verification.worth) or basis(map(Release.parse, report.before))
    untried = report.verification.untried if report.verification else ()
    gap = f" Could not try {', '.join(untried)}." if untried else ""
    ends = [name for finding in report.fixed if finding.kind == CHOSEN_OUTPUT for name in finding.where]
    cut = f" It now ends at {', '.join(ends)}." * bool(ends)
    return f"{_outcome(report)}{cut}{gap} It was {worth}. {next_step(report)}".rstrip()


def _outcome(report: Report) -> str:
    target = ", ".join(report.target)
    wrote = f" Wrote {report.output}." if report.output else ""
    partial = f" Wrote what could be repaired to {report.output}." if report.output else ""
    if report.ok and any(finding.effect != "hint" for finding in report.remaining):
        wrote = f" That target tolerates the problems listed above.{wrote}"
    if report.command == "verify" and report.outcome in ("ok", "warnings", "mismatch"):
        verdict = report.verification.verdict if report.verification else "unverified"
        return {"passed": "The outputs match.", "failed": "The models differ."}.get(
            verdict, "Nothing was shown either way."
        )
    return {
        "error": report.error or "",
        "mismatch": "Verification found a difference. Nothing was written.",
        "ok": f"The model meets the target {target} as it is.{wrote}",
        "warnings": f"The model meets the target {target}.{wrote}",
        "repaired": f"The result meets the target {target}.{wrote}",
        "not verified": f"The result is not verified.{wrote}",
        "repairable": f"The model does not meet the target {target}.",
        "problems remain": f"The target {target} is not met.{partial}",
    }[report.outcome]

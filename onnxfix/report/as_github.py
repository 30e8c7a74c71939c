"""Reports as GitHub Actions workflow commands, which annotate a run."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from onnxfix.legality import Effect
from onnxfix.report import wording
from onnxfix.report.report import Report

_MOST_PER_LEVEL = 10  # in one step. GitHub drops the others without a word.
_LEVELS = ("error", "warning", "notice")


class _Annotation(NamedTuple):
    level: str
    effect: Effect
    file: str
    title: str
    lines: list[str]


def annotations(reports: Sequence[Report]) -> Iterator[str]:
    """The worst of each level as annotations, and the others as plain lines of the log."""
    found = sorted((one for report in reports for one in _annotations_of(report)), key=lambda one: -one.effect)
    for level in _LEVELS:
        own = [one for one in found if one.level == level]
        shown = own if len(own) <= _MOST_PER_LEVEL else own[: _MOST_PER_LEVEL - 1]
        yield from map(_command, shown)
        if rest := own[len(shown) :]:
            yield f"::{level} title=onnxfix::{len(rest):,} more {level}s are in this step's log."
            yield from (wording.printable(f"onnxfix: {one.file}: {level}: {'; '.join(one.lines)}") for one in rest)
    yield from (f"onnxfix: {wording.printable(report.source)}: {report.outcome}" for report in reports)


def _annotations_of(report: Report) -> Iterator[_Annotation]:
    for finding in report.remaining:
        level = "error" if finding.blocking else "notice" if finding.effect == "hint" else "warning"
        lines = [finding.message, *(f"{name}: {text}" for name, text in wording.facts(finding, report.command))]
        yield _Annotation(level, Effect[finding.effect.upper()], report.source, f"onnxfix: {finding.kind}", lines)
    if report.verification and not report.verification.passed:
        level = "error" if report.verification.verdict == "failed" or report.verification_required else "warning"
        lines = [text for _, text in wording.verification_lines(report.verification)]
        yield _Annotation(level, Effect.FAILS, report.source, "onnxfix: verification", lines)
    if report.error is not None:
        yield _Annotation("error", Effect.FAILS, report.source, "onnxfix", [report.error])


def _command(annotation: _Annotation) -> str:
    level, _, file, title, lines = annotation

    def escaped(text: str, also: str = "") -> str:
        return "".join(f"%{ord(char):02X}" if char in f"%{also}" else char for char in wording.printable(text))

    return f"::{level} file={escaped(file, ':,')},title={escaped(title, ':,')}::{'%0A'.join(map(escaped, lines))}"

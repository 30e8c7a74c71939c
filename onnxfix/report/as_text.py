"""Reports for a terminal. Every string goes in as `Text`, so that rich reads no markup in a model's names."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from rich.console import Console
from rich.table import Table
from rich.text import Text

from onnxfix.findings import Finding, Status
from onnxfix.report import trials_table, wording
from onnxfix.report.report import Report
from onnxfix.verification.claims import Verification

_LABEL_WIDTH = 12
_FAULTS_SHOWN = 5
_UNLIMITED = 10_000
_PARTIAL = "only in part: the rewrites change no output on the CPU, but the problems above remain"
_COLOURS = {
    **dict.fromkeys(["ok", "fixed", "repaired"], "green"),
    **dict.fromkeys(["stranded", "repairable", "left", "hint", "warnings", "not verified"], "yellow"),
    **dict.fromkeys(["wrong", "fails", "remains", "problems remain", "mismatch", "error"], "red"),
}


def show(report: Report, console: Console) -> None:
    has_upgrade = False
    for group in wording.by_cure((*report.fixed, *report.remaining)):
        _findings(group if not has_upgrade else [replace(one, upgrade=None) for one in group], report.command, console)
        has_upgrade |= group[0].upgrade is not None
    if report.before:
        _matrix(report, console)
    if report.verification:
        _trials(report, report.verification, console)
        _lines(console, wording.verification_lines(report.verification)[1:])
        if any(device.after.latency_ms is not None for device in report.verification.devices):
            console.print(Text(wording.BINDING_ADVICE), soft_wrap=True)
    elif report.command == "repair":
        _line(console, "verified", "no: verification was turned off")
    _lines(console, (("note", note) for note in report.notes))
    console.print()
    console.print(_text(wording.closing(report), f"bold {_COLOURS[report.outcome]}"), soft_wrap=True)


def _findings(group: Sequence[Finding], command: str, console: Console) -> None:
    """Each fault with its places, and then what they share."""
    badge = wording.badge(group[0], command)
    for index, finding in enumerate(group[:_FAULTS_SHOWN]):
        times = f" ({len(finding.where):,} times)" if len(finding.where) > 1 else ""
        _line(console, "  and" if index else badge, finding.message + times, f"bold {_COLOURS[badge]}", "bold")
        _lines(console, [("  where", wording.places(finding))] * bool(finding.where))
    if hidden := len(group[_FAULTS_SHOWN:]):
        _line(console, "  and", f"{hidden:,} more, which --format json lists", f"bold {_COLOURS[badge]}")
    affects = tuple(dict.fromkeys(name for finding in group for name in finding.affects))
    shared = wording.facts(replace(group[0], where=(), affects=affects), command)
    _lines(console, ((f"  {name}", text) for name, text in shared))
    console.print()


def _trials(report: Report, verification: Verification, console: Console) -> None:
    is_partial = verification.passed and not report.ok
    _line(console, "verified", _PARTIAL if is_partial else trials_table.verdict(verification))
    if not (rows := trials_table.rows(report, verification)):
        return
    table = Table(*trials_table.HEADINGS, box=None, pad_edge=False, padding=(0, 1), header_style="dim")
    table.columns[0].overflow = table.columns[2].overflow = "fold"
    table.columns[1].no_wrap = True
    for row in rows:
        table.add_row(
            _text(row.runtime), row.done, _text(row.result, {True: "green", False: "red", None: ""}[row.holds])
        )
    width = console.width - _LABEL_WIDTH if console.is_terminal else _UNLIMITED
    for segments in console.render_lines(table, console.options.update_width(max(width, 40)), pad=False):
        line = Text.assemble(" " * _LABEL_WIDTH, *((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        console.print(line, soft_wrap=True)


def show_summary(reports: Sequence[Report], console: Console) -> None:
    """Print a table with one row for each model."""
    table = Table("model", "outcome", "verified", "detail", box=None, pad_edge=False, header_style="bold")
    for column in table.columns:
        column.overflow = "fold"
    for report in reports:
        blockers = [finding for finding in report.remaining if finding.blocking]
        detail = report.error or "; ".join(dict.fromkeys(finding.message for finding in blockers[:2]))
        if report.verification and report.verification.verdict == "failed":
            detail = report.verification.summary
        verdict = report.verification.verdict if report.verification else "-"
        table.add_row(_text(report.source), _text(report.outcome, _COLOURS[report.outcome]), verdict, _text(detail))
    # In a log or pipe, each model stays on one line.
    (console if console.is_terminal else Console(file=console.file, width=_UNLIMITED)).print(table)
    tally = ", ".join(f"{number} {outcome}" for outcome, number in wording.tally(reports))
    total = wording.count(len(wording.models(reports)), "model")
    console.print()
    console.print(_text(f"{total}: {tally}{wording.uncopied(reports)}", "bold"), soft_wrap=True)


def _matrix(report: Report, console: Console) -> None:
    rows = {"before": report.before, "after": report.after}
    if report.command == "check":
        rows = {"now": report.before} | ({"if repaired": report.after} if report.after != report.before else {})
    pending = wording.columns([report])
    while pending:  # as many columns at a time as the terminal holds
        lines, width = [Text.assemble((name.ljust(_LABEL_WIDTH), "dim")) for name in ("", *rows)], _LABEL_WIDTH
        while pending:
            cells = [Text(pending[0].title, "bold"), *(_cell(row, pending[0].release) for row in rows.values())]
            needed = max(map(len, cells)) + 3
            if width > _LABEL_WIDTH and width + needed - 3 > console.width:
                break
            for line, cell in zip(lines, cells, strict=True):
                line.append_text(cell).append(" " * (needed - len(cell)))
            width += needed
            del pending[0]
        for line in lines:
            line.rstrip()
            console.print(line, soft_wrap=True)


def _cell(row: dict[str, Status], release: str) -> Text:
    return Text(wording.status(row[release], release), _COLOURS[row[release].effect])


def _lines(console: Console, lines: Iterable[tuple[str, str]]) -> None:
    for name, text in lines:
        _line(console, name, text)


def _line(console: Console, name: str, text: str, name_style: str = "dim", style: str = "") -> None:
    """A label with a hanging indent. In a log or pipe, the text stays on one line, where grep finds it."""
    content = _text(text, style)
    wrapped = content.wrap(console, max(20, console.width - _LABEL_WIDTH)) if console.is_terminal else [content]
    for index, part in enumerate(wrapped):
        part.rstrip()
        console.print(
            Text.assemble((f"{'' if index else name} ".ljust(_LABEL_WIDTH), name_style), part), soft_wrap=True
        )


def _text(text: str, style: str = "") -> Text:
    return Text(wording.printable(text), style)

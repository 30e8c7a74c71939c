"""Reports for a terminal. Every string goes in as `Text`, so that rich reads no markup in a model's names."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from onnxfix.findings import Status
from onnxfix.report import wording
from onnxfix.report.report import Report

_LABEL_WIDTH = 12
_UNLIMITED = 10_000
_COLOURS = {
    **dict.fromkeys(["ok", "fixed", "repaired"], "green"),
    **dict.fromkeys(["stranded", "repairable", "left", "hint", "warnings", "not verified"], "yellow"),
    **dict.fromkeys(["wrong", "fails", "remains", "problems remain", "mismatch", "error"], "red"),
}


def show(report: Report, console: Console) -> None:
    for finding in (*report.fixed, *report.remaining):
        badge = wording.badge(finding, report.command)
        times = f" ({len(finding.where):,} times)" if len(finding.where) > 1 else ""
        _line(console, badge, finding.message + times, f"bold {_COLOURS[badge]}", "bold")
        _lines(console, ((f"  {name}", text) for name, text in wording.facts(finding, report.command)))
        console.print()
    if report.before:
        _matrix(report, console)
    if report.verification:
        _lines(console, wording.verification_lines(report.verification))
        if any(device.after.latency_ms is not None for device in report.verification.devices):
            console.print(Text(wording.BINDING_ADVICE), soft_wrap=True)
    elif report.command == "repair":
        _line(console, "verified", "no: verification was turned off")
    _lines(console, (("note", note) for note in report.notes))
    console.print()
    console.print(_text(wording.closing(report), f"bold {_COLOURS[report.outcome]}"), soft_wrap=True)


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

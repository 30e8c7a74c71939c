"""Prints the reports on standard output, and exits."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

import typer
from rich.console import Console
from rich.text import Text

from onnxfix.cli.flags import Format
from onnxfix.report import Report, as_github, as_json, as_text, wording
from onnxfix.report.report import BAD_INPUT, MISMATCH, worst_exit_code


def finish(
    reports: Sequence[Report], form: Format, page: Path | None, *, many: bool = False, brief: bool = False
) -> None:
    """Print the reports, and exit with the worst code. `brief` prints one row for each model."""
    console = Console(highlight=False)
    if form == Format.JSON:
        print(json.dumps(as_json.of_many(reports) if many else as_json.of_one(reports[0]), indent=2))
    elif form == Format.GITHUB:
        print("\n".join(as_github.annotations(reports)))
    else:
        for report in () if brief else reports:
            if len(reports) > 1:
                console.print(Text(wording.printable(report.source), "bold underline"), soft_wrap=True)
            as_text.show(report, console)
            if len(reports) > 1:
                console.print()
        for report in reports if brief else ():  # a row has no room to say what became of an earlier result
            for note in report.notes if report.exit_code in (BAD_INPUT, MISMATCH) else ():
                console.print(Text(wording.printable(f"{report.source}: {note}")), soft_wrap=True)
        if brief or len(reports) > 1:
            as_text.show_summary(reports, console)
    if page:
        _write_page(reports, page)
    raise typer.Exit(worst_exit_code(reports))


def _write_page(reports: Sequence[Report], page: Path) -> None:
    from onnxfix.report import as_html

    try:
        page.parent.mkdir(parents=True, exist_ok=True)
        page.write_text(as_html.page(reports), encoding="utf-8")
    except OSError as error:  # only warn, since exit 2 would suggest that no model was written
        print(f"onnxfix: cannot write {wording.printable(str(page))}: {error.strerror}", file=sys.stderr)

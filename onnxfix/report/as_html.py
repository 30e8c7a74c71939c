"""Reports as one self-contained page."""

from collections.abc import Sequence
from pathlib import Path

import jinja2

from onnxfix._version import __version__
from onnxfix.findings import Status
from onnxfix.report import drawing, range_plot, wording
from onnxfix.report.report import Report

_SEVERITY = {"ok": 0, "stranded": 1, "wrong": 2, "fails": 3}


def page(reports: Sequence[Report]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda item: wording.printable(item) if type(item) is str else item,
    )
    return environment.get_template("page.html").render(
        reports=reports,
        version=__version__,
        wording=wording,
        drawing=drawing,
        range_plot=range_plot,
        rank=_rank,
    )


def _rank(after: Status, before: Status) -> int:
    """The sort key of a cell in its column."""
    return (_SEVERITY[after.effect] * 4 + _SEVERITY[before.effect]) * 10**7 + (after.stranded or before.stranded)

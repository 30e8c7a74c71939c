"""What `explain`, `targets` and `cache` print."""

import difflib
from collections.abc import Sequence

from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from onnxfix.errors import OnnxfixError
from onnxfix.explain import diagnose, explanations
from onnxfix.legality import RUNTIMES
from onnxfix.report.report import MET, PROBLEMS_REMAIN
from onnxfix.runtimes.registry import reference_runtime

_DIAGNOSE = "`onnxfix check MODEL --target TARGET --prove` tries the model in any runtime that `onnxfix targets` lists."


def explain(query: str) -> int:
    """Describe a pass, a kind of problem or an error message, and return the exit code."""
    known = explanations()
    if name := query if query in known else diagnose(query):
        kind = known[name]
        print(f"{name}: {kind.explanation}\n")
        print(f"  {kind.command}" if kind.command else "onnxfix cannot repair this.")
        return MET

    from onnxfix.passes import built_in
    from onnxfix.rewrite import Pass

    passes = {found.name: found for found in built_in().passes}
    if not query:
        _print_table(("pass", "what it does"), [(name, passes[name].summary) for name in sorted(passes)])
    elif found := passes.get(query.lower().replace("_", "-")):
        print(f"{found.name}\n\n{found.doc}")
        if isinstance(found, Pass):
            print(f"\nOperators: {', '.join(found.ops).replace('*', 'any')}")
    else:
        close = difflib.get_close_matches(query, passes, n=1)
        hint = f"Did you mean {close[0]}?" if close else _DIAGNOSE
        print(f"That is neither a pass nor an error that onnxfix knows. {hint}")
        return PROBLEMS_REMAIN
    return MET


def targets() -> None:
    reference = reference_runtime()
    portable = " and ".join(runtime.name for runtime in RUNTIMES.values() if runtime.is_portable)
    rows = [
        *((runtime.example, runtime.meaning) for runtime in RUNTIMES.values()),
        ("cuda@1.17+", "That release and every later one."),
        ("cuda, cpu", "The installed release, else the newest known."),
        ("portable", f"The default: {portable} from {reference.versions[0]} on, as far as the model allows."),
    ]
    _print_table(("target", "meaning"), rows)
    print()
    known = [(reference.exact(v), reference.newest_opset("", v), reference.newest_ir(v)) for v in reference.versions]
    _print_table(("release", "newest opset", "newest IR"), known)
    print(f"\nInstalled: {reference.installed_version() or 'none'}")


def cache(clear: bool) -> None:
    from onnxfix.runtimes.install import cache

    rows, total, obstacles = [], 0, []
    for entry in cache.entries():
        name, size = entry.name if cache.is_complete(entry) else f"{entry.name} (unfinished)", cache.size(entry)
        try:
            if clear:
                cache.remove(entry)
        except OnnxfixError as obstacle:
            obstacles.append(str(obstacle))
        else:
            rows.append((name, decimal(size)))
            total += size
    if rows:
        _print_table(("removed" if clear else "installed", "size"), rows)
        print()
    amount = decimal(total) if rows else "Nothing"
    print(f"{amount} {'was removed from' if clear else 'is installed in'} {cache.folder()}")
    if obstacles:
        raise OnnxfixError("; ".join(obstacles))


def _print_table(headings: tuple[str, ...], rows: Sequence[Sequence[object]]) -> None:
    grid = Table(*headings, box=None, pad_edge=False, header_style="bold")
    grid.columns[0].no_wrap = True
    for row in rows:
        grid.add_row(*(Text(str(cell)) for cell in row))
    Console(highlight=False).print(grid)

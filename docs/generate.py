"""Writes the pass reference from the passes' own docstrings.

usage: python docs/generate.py
"""

import inspect
import sys
from pathlib import Path

from onnxfix.passes import built_in
from onnxfix.rewrite import Pass

PAGE = Path(__file__).with_name("passes.md")
INTRODUCTION = """\
# Passes

`python docs/generate.py` writes this page from the code. `onnxfix explain PASS` prints one entry, and `--skip PASS`
turns a pass off, so that what it would repair remains a finding.
A pass that names operators is tried only on a node that the target rejects.
"""


def render():
    groups = {}
    for found in built_in().passes:
        module = inspect.getmodule(getattr(found, "rewrite", None) or getattr(found, "find", None) or found.tidy)
        groups.setdefault(sys.modules[module.__package__], []).append(found)
    parts = [INTRODUCTION]
    for package, passes in groups.items():
        parts.append(f"## {package.__name__.rpartition('.')[2].capitalize()}\n\n{inspect.getdoc(package)}\n")
        for found in sorted(passes, key=lambda found: found.name):
            names = ("any" if op == "*" else f"`{op}`" for op in getattr(found, "ops", ()))
            operators = f"\nOperators: {', '.join(names)}.\n" if isinstance(found, Pass) else ""
            parts.append(f"### {found.name}\n\n{found.doc}\n{operators}")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")

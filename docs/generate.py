"""Writes the pass reference from the passes and their fixtures, and the page of known faults from the quirks.
In the page on operators, it writes the tables of the core.

usage: python docs/generate.py
"""

import ast
import difflib
import inspect
import re
import sys
import textwrap
from pathlib import Path

import onnx

import onnxfix
from onnxfix.legality import RUNTIMES, Effect
from onnxfix.legality.quirk import FusionQuirk, quirks_of
from onnxfix.passes import built_in
from onnxfix.passes.operators.core import CORE
from onnxfix.passes.operators.no_rewrite import OUTSIDE_THE_CORE
from onnxfix.rewrite import Pass

DOCS = Path(__file__).parent
FIXTURES = DOCS.parent / "fixtures" / "passes"
MOST_LINES, WIDTH = 6, 110  # of each side of an example

PASSES = """\
# Passes

`python docs/generate.py` writes this page from the code. `onnxfix explain PASS` prints one entry, and `--skip PASS`
turns a pass off, so that what it would repair remains a finding.
A pass that names operators is tried only on a node that the target rejects. Each example shows the lines that a repair
changes in the pass's smallest fixture, with whatever later passes made of them.
"""

FAULTS = """\
# Known faults

These are nodes that a runtime has a kernel for, yet refuses, computes wrongly or leaves to the CPU.
`python docs/generate.py` writes this page from the quirks, each of which carries a small model that shows its fault.
[`python -m onnxfix.recheck`](extending.md#a-release) tries those in a real release.

A provider that is named without releases has the fault in all of them. Some forms of a fault have a narrower range.
`onnxfix check` says how a model that has one would be repaired, or why it cannot be.

| Basis | Means |
|---|---|
| measured | On the CPU or WebGPU, by placement or in a dry run. What CUDA computes is taken to follow the CPU. |
| seen on an H100 | In some releases; ONNX Runtime's source gives the range. |
| guaranteed limit | The least that the WebGPU specification lets an adapter offer. |
| read in the source | In ONNX Runtime's source or its issue tracker, and not run on a GPU. |

A fault that only some values set off is a finding when those values are constants or come straight from a model input.
Values that the model computes, such as pads derived from a shape, are trusted.
"""
SECTIONS = {Effect.WRONG: "Wrong numbers, with no error", Effect.FAILS: "Refusals and crashes"}
SECTIONS |= {Effect.STRANDED: "Left to the CPU", Effect.HINT: "Hints"}
UNUSUAL = "## Only with unusual values\n\nThese depend on the data alone, so they are not findings.\n"


def passes_page():
    groups = {}
    for found in built_in().passes:
        module = inspect.getmodule(next(filter(callable, vars(found).values())))
        groups.setdefault(sys.modules[module.__package__], []).append(found)
    parts = [PASSES]
    for package, passes in groups.items():
        parts.append(f"## {package.__name__.rpartition('.')[2].capitalize()}\n\n{inspect.getdoc(package)}\n")
        for found in sorted(passes, key=lambda found: found.name):
            names = ("any" if op == "*" else f"`{op}`" for op in getattr(found, "ops", ()))
            operators = f"\nOperators: {', '.join(names)}.\n" if isinstance(found, Pass) else ""
            parts.append(f"### {found.name}\n\n{found.doc}\n{operators}{before_and_after(found.name)}")
    return "\n".join(parts)


def before_and_after(name):
    paths = (path for path in sorted((FIXTURES / name).glob("*.onnxtxt")) if ".reference" not in path.suffixes)
    texts = [text for text in (path.read_text(encoding="utf-8") for path in paths) if "# refused:" not in text]
    if not texts:
        return ""
    text = min(texts, key=lambda text: len(re.sub(r"#.*", "", text)))
    settings, model = dict(re.findall(r"^# ([a-z]+): (.*)$", text, re.MULTILINE)), onnx.parser.parse_model(text)
    target, options = settings["target"].split(), ast.literal_eval(settings.get("options", "{}"))
    result = onnxfix.repair(model, target=target, verify=False, **options)
    names = {word: word for word in ["", *re.findall(r"\w+", text)]}
    diff = list(difflib.ndiff(listing(model, names), listing(result.model, names)))
    before, after = ([line for line in diff if line[0] == sign] for sign in "-+")
    if [line[1:] for line in before] == [line[1:] for line in after]:  # at most the order has changed
        return ""
    return "\n".join(["", "```diff", f"# for {', '.join(target)}", *cut(before), *cut(after), "```", ""])


def cut(lines):
    if len(lines) > MOST_LINES:
        lines = [*lines[: MOST_LINES - 2], f"{lines[0][0]} ... {len(lines) - MOST_LINES + 1} more", lines[-1]]
    return [line if len(line) <= WIDTH else f"{line[: WIDTH - 3]}..." for line in lines]


def listing(model, names):
    """A line for each part of a model. Values that are not in `names` are numbered, and added to it."""
    used = {node.domain for node in model.graph.node} - {""}  # these go without saying
    imports = [f"opset {one.version} {one.domain}".strip() for one in model.opset_import if one.domain not in used]
    functions = [f"function {function.domain}.{function.name}" for function in model.functions]
    return [f"IR version {model.ir_version}", *imports, *functions, *graph_lines(model.graph, names)]


def graph_lines(graph, names):
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {n.output[0]: a.t for n in graph.node if n.op_type == "Constant" for a in n.attribute if a.t.data_type}

    def spelled(name):
        if name in constants and name not in names:
            return constant_text(constants[name])
        return names.setdefault(name, f"t{sum(old != new for old, new in names.items()) + 1}") or '""'

    for role, infos in ("input", graph.input), ("output", graph.output):
        yield from (f"{role} {onnx.helper.printable_value_info(info).lstrip('%')}" for info in infos)
    for node in graph.node:
        if node.op_type == "Constant" and node.output[0] in constants.keys() - names.keys():
            continue
        given = ", ".join(attribute_text(attribute) for attribute in sorted(node.attribute, key=lambda one: one.name))
        call = f"{node.domain}.{node.op_type}".lstrip(".") + (given and f"<{given}>")
        yield f"{', '.join(map(spelled, node.output))} = {call}({', '.join(map(spelled, node.input))})"
        for attribute in node.attribute:
            yield from (textwrap.indent(line, "  ") for line in graph_lines(attribute.g, names))


def constant_text(tensor):
    values = onnx.numpy_helper.to_array(tensor)
    if values.size > 4 or values.ndim > 1 or values.dtype.kind not in "biuf":
        return f"{onnx.TensorProto.DataType.Name(tensor.data_type).lower()}{list(values.shape)}"
    return value_text(values.tolist())


def attribute_text(attribute):
    return f"{attribute.name} = {value_text(onnx.helper.get_attribute_value(attribute))}"


def value_text(value):
    match value:
        case list():
            return f"[{', '.join(map(value_text, value))}]"
        case bytes():
            return f'"{value.decode(errors="replace")}"'
        case float():
            return f"{value:.4g}"
        case int():
            return str(value)
    return constant_text(value) if isinstance(value, onnx.TensorProto) else "..."


def faults_page():
    quirks = sorted(quirks_of(*RUNTIMES.values()), key=lambda quirk: (operators_of(quirk), quirk.message))
    parts = [FAULTS]
    for effect, title in SECTIONS.items():
        if chosen := [quirk for quirk in quirks if quirk.effect == effect and not quirk.only_with]:
            parts += [f"## {title}\n", fault_table(chosen)]
    if chosen := [quirk for quirk in quirks if quirk.only_with]:
        parts += [UNUSUAL, fault_table(chosen)]
    return "\n".join(parts)


def fault_table(quirks):
    rows = [("Operators", "Fault", "Where", "Basis"), ("---",) * 4]
    for quirk in quirks:
        fault = quirk.message + (quirk.only_with and f" (with {quirk.only_with})")
        rows.append((operators_of(quirk), fault, where(quirk), quirk.basis.value))
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def operators_of(quirk):
    """A step of a chain that may be left out stands in brackets."""
    if len(quirk.anchors) > 100:
        return "Any"
    steps = [(" or ".join(re.findall(r"[\w.:]+", step)), step.endswith(("*", "?"))) for step in quirk.ops.split()]
    steps = [f"({ops})" if is_optional else ops for ops, is_optional in steps]
    return (" → " if isinstance(quirk, FusionQuirk) else ", ").join(steps).replace("com.microsoft::", "ORT's ")


def where(quirk):
    """Such as `cpu, cuda to 1.20`. A provider that has another's kernels goes without saying."""
    ranges = {}
    for provider in RUNTIMES.values():
        listed = [release for release in provider.versions if (provider.name, release) in quirk.on]
        if listed and (provider.kernels, listed[0]) not in quirk.on - {(provider.name, listed[0])}:
            ranges.setdefault(span(listed, provider.versions), []).append(provider.name)
    return "; ".join(f"{', '.join(sorted(names))} {releases}".strip() for releases, names in ranges.items())


def span(listed, known):
    first, last = known.index(listed[0]), known.index(listed[-1])
    if last - first >= len(listed):
        return ", ".join(map(str, listed))
    if last == len(known) - 1:
        return f"from {listed[0]}" if first else ""
    return str(listed[0]) if first == last else f"{listed[0] if first else ''} to {listed[-1]}".strip()


def operators_page():
    """The page as it is, with the rows of two tables written anew."""
    text = (DOCS / "operators.md").read_text(encoding="utf-8")
    for head, rows in {
        "| Group | Core operators |": [(group, listed(ops)) for group, ops in CORE.items()],
        "| Outside the core | Why |": [(listed(ops), reason) for ops, reason in OUTSIDE_THE_CORE.items()],
    }.items():
        before, table = text.split(head)
        lines = "".join(f"| {left} | {right} |\n" for left, right in rows)
        text = f"{before}{head}\n|---|---|\n{lines}\n{table.partition(chr(10) * 2)[2]}"
    return text


def listed(ops):
    names = ", ".join(name.rpartition("::")[2] for name in ops.split())
    return f"`ai.onnx.ml`: {names}" if "::" in ops else names


PAGES = {DOCS / "passes.md": passes_page, DOCS / "faults.md": faults_page, DOCS / "operators.md": operators_page}

if __name__ == "__main__":
    for page, render in PAGES.items():
        page.write_text(render(), encoding="utf-8")

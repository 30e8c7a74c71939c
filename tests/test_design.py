"""The properties of the source that keep it open to new runtimes and passes. Ruff's banned imports enforce more."""

import ast
import re
from pathlib import Path

import onnxfix
import onnxfix.passes
from onnxfix.legality import RUNTIMES

CORE, PASSES = Path(onnxfix.__file__).parent, Path(onnxfix.passes.__file__).parent
MAP = Path(__file__).parent.parent / "docs" / "extending.md"

# A layer may import only those before it. `runtimes` is the interface, and `implementations` are behind it.
LAYERS = """_version errors folders options hub signatures schemas runtimes graph files legality implementations
    findings explain verification rewrite passes plugins report driver batch api recheck cli __main__""".split()
IMPLEMENTATIONS = (["ort"], ["tensorrt"], ["standard"], ["opencv"], ["openvino"])


def layer_of(parts):
    is_implementation = parts[0] == "runtimes" and parts[1:2] in IMPLEMENTATIONS
    return "implementations" if is_implementation else parts[0]


def sources():
    """Each module's layer, and its file."""
    core = [(layer_of(list(path.relative_to(CORE).with_suffix("").parts)), path) for path in CORE.rglob("*.py")]
    passes = [("passes", path) for path in PASSES.rglob("*.py")]
    return [found for found in core if found[0] not in ("__init__", "passes")] + passes


def imported_layers(node):
    """An import that only the type checker sees is no dependency."""
    if isinstance(node, ast.ImportFrom | ast.Import):
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        names = (f"{prefix}{alias.name}".split(".") for alias in node.names)
        yield from (layer_of(inner) for package, *inner in names if package == "onnxfix" and inner)
    elif not (isinstance(node, ast.If) and getattr(node.test, "id", "") == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imported_layers(child)


def imports():
    return [(layer, path, other) for layer, path in sources() for other in imported_layers(ast.parse(path.read_text()))]


def test_imports_go_one_way():
    assert not {(str(path), other) for layer, path, other in imports() if LAYERS.index(other) > LAYERS.index(layer)}


def test_only_a_runtime_imports_its_implementation():
    assert {layer for layer, _, other in imports() if other == "implementations"} == {"implementations"}


def test_no_pass_imports_a_runtime():
    assert "runtimes" not in {other for layer, _, other in imports() if layer == "passes"}


def test_nothing_outside_the_runtimes_names_one():
    """The exceptions are part of the contract: the values of `--device`, and the JSON report's fields for CUDA."""
    names = set(RUNTIMES) - {"onnx"}
    naming = {
        path.name
        for layer, path in sources()
        for node in ast.walk(ast.parse(path.read_text()))
        if "runtimes" not in path.parts and isinstance(node, ast.Constant) and node.value in names
    }
    assert naming == {"options.py", "flags.py", "claims.py"}


def test_passes_hold_no_release_numbers():
    assert not [str(path) for path in PASSES.rglob("*.py") if re.search(r'"1\.\d\d"', path.read_text())]


def test_the_map_of_the_source_is_true():
    drawing = MAP.read_text().split("```")[1].strip().splitlines()
    listed, parents = set(), {}
    for line in drawing:
        indent, names = re.match(r"( *)(\S+(?: \S+)*)", line).groups()
        for name in names.split():
            parents[len(indent)] = path = parents.get(len(indent) - 2, MAP.parent.parent) / name
            listed.add(path)
    packages = {path.parent for root in (CORE, PASSES) for path in root.glob("*/__init__.py")}
    packages |= {path.parent for path in CORE.glob("runtimes/*/__init__.py")}
    modules = {path for path in CORE.glob("*.py") if not path.name.startswith("_")}
    assert len(drawing) <= 45
    assert not [path for path in listed if not path.exists()]
    assert {path.name for path in packages | modules} <= {path.name for path in listed}

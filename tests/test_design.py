"""The properties of the source that keep it open to new providers and passes."""

import ast
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import onnx

import onnxfix
import onnxfix.passes
from tests.helpers import assert_same, ops, parse, random_feeds, run, saved

CORE, PASSES = Path(onnxfix.__file__).parent, Path(onnxfix.passes.__file__).parent

# A layer may import only those before it.
LAYERS = """_version errors folders options hub tables graph files runtime targets kinds symptoms findings verification
    rewrite passes plugins pipeline job experiments report commands batch api recheck cli __main__""".split()


def sources():
    """Each module's layer, and its file."""
    core = [(path.relative_to(CORE).parts[0].removesuffix(".py"), path) for path in CORE.rglob("*.py")]
    return [found for found in core if found[0] not in ("__init__", "passes")] + [
        ("passes", path) for path in PASSES.rglob("*.py")
    ]


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1] for name in names if name.startswith("onnxfix."))


def test_imports_go_one_way():
    upwards = {
        (str(path), other)
        for layer, path in sources()
        for other in imported_layers(path)
        if LAYERS.index(other) > LAYERS.index(layer)
    }
    assert not upwards


def test_the_core_hardly_names_a_provider():
    core = [path for layer, path in sources() if layer != "passes" and not {"providers", "quirks"} & set(path.parts)]
    assert sum(len(re.findall(r'"(?:cpu|cuda)"', path.read_text())) for path in core) <= 20


def test_passes_hold_no_release_numbers():
    assert not [str(path) for path in PASSES.rglob("*.py") if re.search(r'"1\.\d\d"', path.read_text())]


TOY = """
from onnxfix.targets.provider import Provider


class Toy(Provider):
    name, title = "toy", "Toy"
    example, meaning = "toy", "A runtime that has three operators."

    def has_kernel(self, signature, release):
        return signature.op in ("Add", "Mul", "Sigmoid")


PROVIDER = Toy()
"""


def test_a_provider_is_one_folder(tmp_path):
    copy = tmp_path / "onnxfix"
    shutil.copytree(CORE, copy, ignore=shutil.ignore_patterns("passes"))
    shutil.copytree(PASSES, copy / "passes")
    (copy / "targets" / "providers" / "toy").mkdir()
    (copy / "targets" / "providers" / "toy" / "__init__.py").write_text(TOY)

    def command(*arguments):
        variables = os.environ | {"PYTHONPATH": str(tmp_path)}
        call = [sys.executable, "-m", "onnxfix", *arguments, "--target", "toy"]
        return subprocess.run(call, cwd=tmp_path, env=variables, capture_output=True, text=True, check=False)

    gate = parse("g (float[n] x) => (float[n] y) { y = com.microsoft.QuickGelu(x) }", com_microsoft=1)
    saved(gate, tmp_path / "gate.onnx")
    saved(parse("g (float[n] x) => (float[n] y) { y = Cos(x) }"), tmp_path / "cosine.onnx")

    assert command("repair", "gate.onnx", "out.onnx").returncode == 0
    assert ops(onnx.load(tmp_path / "out.onnx")) == {"Mul": 2, "Sigmoid": 1}
    assert_same(run(tmp_path / "out.onnx", random_feeds(gate)), run(gate, random_feeds(gate)))
    refusal = command("check", "cosine.onnx")
    assert refusal.returncode == 1 and "Toy does not take Cos" in refusal.stdout

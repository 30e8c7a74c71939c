"""Runs the manual's commands and snippets, in a folder that has the files that they name.

The snippets that load a model in OpenCV, OpenVINO, QNN, tract, a browser or a CUDA graph are in those runtimes' tests.
"""

import re
import shlex
import subprocess

import numpy as np
import pytest
import typer

from onnxfix.cli.app import app
from onnxfix.runtimes.tensorrt import installation, table
from tests.helpers import FIXTURES, assert_same, parse, run, saved, with_weights

ROOT = FIXTURES.parent
PAGES = {page.stem: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]}
IMAGES = {"images": np.random.default_rng(0).random((1, 3, 224, 224), np.float32)}
RUNNER = """import onnxruntime
def run(model_path, inputs):
    return onnxruntime.InferenceSession(model_path, providers=["CPUExecutionProvider"]).run(None, inputs)
"""
# These need another program, machine or environment, take minutes, or empty the cache. Only their syntax is checked.
NOT_RUN = re.compile(r"--python|--command|--scheduler|hf://|jetson|learn|--clear")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def commands():
    lines = [line for page in sorted(PAGES) for block in blocks(page, "sh") for line in block.splitlines()]
    options = re.findall(r"`(--(?:target|runner) [^`]*)`", PAGES["README"])
    lines += [f"onnxfix repair in.onnx out.onnx {option}" for option in options]
    return list(dict.fromkeys(shlex.join(shlex.split(one, True)[1:]) for one in lines if one.startswith("onnxfix ")))


def classifier(inputs="", nodes="y = Relu(boxes)"):
    text = f"""g (float[batch, 3, 224, 224] images {inputs}) => (float[batch, 2, 4, 4] y) {{
        boxes = Conv<strides = [64, 64]>(images, w) scores = Sigmoid(boxes) {nodes} }}"""
    return with_weights(parse(text, opset=13), w=np.linspace(-1, 1, 6, dtype=np.float32).reshape(2, 3, 1, 1))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name in "in model saved model_quantized quantized optimized full half detector zoo/one models/one".split():
        saved(classifier(), tmp_path / f"{name}.onnx")
    saved(classifier(", int64 sr", "rate = Cast<to = 1>(sr) y = Mul(scores, rate)"), tmp_path / "silero_vad.onnx")
    np.savez(tmp_path / "real.npz", **IMAGES)
    (tmp_path / "run.py").write_text(RUNNER)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("command", commands())
def test_a_command_is_well_formed(command):
    name, *arguments = shlex.split(command)
    assert typer.main.get_command(app).commands[name].make_context(name, arguments).params is not None


@pytest.mark.releases
@pytest.mark.parametrize("command", [one for one in commands() if not NOT_RUN.search(one)])
def test_a_command_succeeds(command, folder, cli):
    ran = cli(*shlex.split(command))
    assert ran.code == 0, ran.out + ran.err


@pytest.mark.releases
@pytest.mark.parametrize(("page", "written"), [("README", "out.onnx"), ("index", "real.npz"), ("api", "model.onnx")])
def test_a_script_writes_its_file(page, written, folder):
    (folder / written).unlink(missing_ok=True)
    exec(blocks(page, "python")[0], {})
    assert (folder / written).exists()


def test_the_pass_of_your_own_is_used(folder):
    saved(parse("g (float[2] x) => (float[2] y) { y = acme.Smooth(x) }", acme=1), folder / "model.onnx")
    exec(blocks("extending", "python")[0], names := {})
    assert names["result"].ok and names["result"].fixed[0].fix.passes[0] == "smooth"


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_loading_in_onnx_runtime(folder):
    exec(blocks("onnxruntime", "python")[0], names := {})
    assert_same(names["run"]("in.onnx", IMAGES), run("in.onnx", IMAGES), 1e-2)  # a GPU would use TF32


def test_building_an_engine(folder):
    if (environment := installation.cached(table.version())) is None:
        pytest.skip("needs TensorRT for RTX, which `onnxfix check MODEL --target tensorrt --prove` fetches")
    snippet = blocks("tensorrt", "python")[0].replace(
        "import tensorrt as", "import tensorrt_rtx_libs, tensorrt_rtx_bindings as"
    )
    script = f"{snippet}\nprint(build('in.onnx', {{'images': (1, 3, 224, 224)}}).nbytes)"
    built = subprocess.run([environment.python, "-c", script], capture_output=True, text=True)
    assert built.returncode == 0 and int(built.stdout.split()[-1]) > 0, built.stderr

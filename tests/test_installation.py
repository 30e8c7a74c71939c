"""The bare command works outside the checkout, installed from a wheel and from a git URL."""

import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import onnx
import pytest
import uv

from tests.helpers import FIXTURES

ROOT = FIXTURES.parent


def execute(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    copy = tmp_path / "source"
    for name in ("onnxfix", "passes"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__", ".*", "passes"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    return copy


def wheel(source):
    execute(uv.find_uv_bin(), "build", "--wheel", "--python", sys.executable, cwd=source)
    (built,) = (source / "dist").glob("*.whl")
    shipped = {name.replace("onnxfix/passes/", "passes/") for name in zipfile.ZipFile(built).namelist()}
    files = [path for name in ("onnxfix", "passes") for path in (source / name).rglob("*") if path.is_file()]
    assert {path.relative_to(source).as_posix() for path in files} - shipped == {"passes/ruff.toml"}
    return built


def git_url(source):
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        execute("git", *command, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.skipif(sys.platform == "win32", reason="assumes the layout of a POSIX environment")
@pytest.mark.parametrize("package", [wheel, git_url])
def test_the_installed_command_repairs(source, tmp_path, package):
    home = tmp_path / "environment"
    execute(uv.find_uv_bin(), "venv", "--python", sys.executable, home, cwd=tmp_path)
    execute(uv.find_uv_bin(), "pip", "install", "--python", home, "--no-deps", package(source), cwd=tmp_path)
    shutil.rmtree(source)
    # The dependencies come from this environment. Its editable onnxfix does not: .pth files do not nest.
    packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
    (packages / "dependencies.pth").write_text(str(Path(onnx.__file__).parent.parent))
    broken = FIXTURES / "cases" / "fusedconv_no_activation.onnx"
    assert "outputs match" in execute(
        home / "bin" / "onnxfix", "repair", broken, "out.onnx", "--report", "out.html", cwd=tmp_path
    )

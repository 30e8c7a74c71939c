"""Installing runtimes: real uv, with small stand-in wheels from a folder or from a server on this machine."""

import base64
import hashlib
import http.server
import os
import signal
import socket
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import psutil
import pytest
from filelock import FileLock

import onnxfix
from onnxfix.options import Notice
from onnxfix.runtimes import Unavailable
from onnxfix.runtimes.child import Child
from onnxfix.runtimes.install import cache, integrity, tools
from onnxfix.runtimes.install.package_index import users_index
from onnxfix.runtimes.ort import wheels
from onnxfix.runtimes.ort.cuda import null_device
from tests.helpers import dense, saved

VERSION = "1.17.3"


def wheel(folder, name, version):
    info = f"{name}-{version}.dist-info"
    files = {
        f"{name}/__init__.py": f"__version__ = '{version}'\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    digests = {path: base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()) for path, text in files.items()}
    record = "".join(f"{path},sha256={digests[path].decode().rstrip('=')},{len(files[path])}\n" for path in files)
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        for path, text in (files | {f"{info}/RECORD": f"{record}{info}/RECORD,,\n"}).items():
            archive.writestr(path, text)


@pytest.fixture
def home(tmp_path, monkeypatch):
    """Where the release goes. The only index is a folder, which the project in the current folder names."""
    for name in [name for name in os.environ if name.startswith(("UV_", "PIP_"))]:
        monkeypatch.delenv(name)
    for name, place in (("ONNXFIX_CACHE", "cache"), ("UV_CACHE_DIR", "uv"), ("XDG_CONFIG_HOME", "config")):
        monkeypatch.setenv(name, str(tmp_path / place))
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "wheels").mkdir()
    for name, version in (("onnxruntime", VERSION), ("onnxruntime", "1.30.0"), ("numpy", "1.26.4"), ("numpy", "2.0.0")):
        wheel(tmp_path / "wheels", name, version)
    Path("pyproject.toml").write_text('[tool.uv]\nno-index = true\nfind-links = ["wheels"]\n')
    return tmp_path / "cache" / f"onnxruntime-{VERSION}"


@pytest.fixture
def stalled(home, monkeypatch):
    """An index that never answers."""
    Path("pyproject.toml").unlink()
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(90)
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"http://me:s3cret@127.0.0.1:{server.getsockname()[1]}/simple")
        yield server


def install(**options):
    said = []
    wheels.install_release(VERSION, said.append, gpu=False, **options)
    return said


def held(home):
    return sorted(path.stem for path in home.rglob("*.dist-info"))


def test_only_the_index_of_a_project_counts(home, monkeypatch):
    with Path("pyproject.toml").open("a") as file:
        file.write('override-dependencies = ["onnxruntime>=1.30"]\nexclude-newer = "2001-01-01"\n')
    Path(".python-version").write_text("3.4")
    Path("pins.txt").write_text("numpy>=2")
    for name, value in (("UV_OVERRIDE", "pins.txt"), ("UV_CONSTRAINT", "pins.txt"), ("UV_PYTHON", "3.4")):
        monkeypatch.setenv(name, value)
    (notice,) = install()
    assert isinstance(notice, Notice) and all(part in notice for part in (f"onnxruntime {VERSION}", str(home), "MB"))
    assert held(home) == ["numpy-1.26.4", f"onnxruntime-{VERSION}"]
    assert install() == []


def test_pips_settings_count_unless_uvs_name_the_main_index(home, tmp_path, monkeypatch):
    Path("pyproject.toml").unlink()
    Path("pip.conf").write_text("[global]\nindex-url = https://a.invalid\n[install]\nfind-links = wheels missing\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", "pip.conf")
    assert users_index().variables["UV_DEFAULT_INDEX"] == "https://a.invalid"
    monkeypatch.setenv("PIP_INDEX_URL", "https://b.invalid")
    assert users_index().variables["UV_DEFAULT_INDEX"] == "https://b.invalid"
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    assert install()
    (tmp_path / "config/uv").mkdir(parents=True)
    (tmp_path / "config/uv/uv.toml").write_text('[[index]]\nname = "c"\nurl = "https://c.invalid"\ndefault = true\n')
    monkeypatch.setenv("APPDATA", str(tmp_path / "config"))
    assert users_index().variables["UV_DEFAULT_INDEX"] == "c=https://c.invalid" and not users_index().links


def test_credentials_reach_the_index_and_no_message(home, monkeypatch):
    seen = []

    class Broken(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.headers["Authorization"])
            self.send_error(400)

    with http.server.HTTPServer(("127.0.0.1", 0), Broken) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/t0ken/simple"
        Path("pyproject.toml").write_text(f'[[tool.uv.index]]\nname = "own"\nurl = "{address}"\ndefault = true\n')
        monkeypatch.setenv("UV_INDEX_OWN_USERNAME", "me")
        monkeypatch.setenv("UV_INDEX_OWN_PASSWORD", "s3cret")
        with pytest.raises(Unavailable, match="400") as raised:
            install()
        server.shutdown()
    assert f"Basic {base64.b64encode(b'me:s3cret').decode()}" in seen
    assert "s3cret" not in str(raised.value) and "t0ken" not in str(raised.value) and not home.exists()


def _replace_with(requirement):
    def poison(home):
        python = integrity.python_in(home)
        subprocess.run([sys.executable, "-m", "uv", "pip", "install", "--python", python, requirement], check=True)

    return poison


def _package(home):
    return next(home.rglob("onnxruntime/__init__.py"))


DAMAGE = {
    "no python": lambda home: integrity.python_in(home).unlink(),
    "a missing file": lambda home: _package(home).unlink(),
    "a changed file, which uv's cache shares": lambda home: _package(home).write_text("__version__ = '1.17.4'\n"),
    "another release": _replace_with("onnxruntime==1.30.0"),
    "another numpy": _replace_with("numpy>=2"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_environment_is_absent_until_it_is_rebuilt(damage, home):
    install()
    DAMAGE[damage](home)
    assert wheels.cached_release(VERSION, gpu=False) is None
    assert len(install()) == 1
    assert held(home) == ["numpy-1.26.4", f"onnxruntime-{VERSION}"] and VERSION in _package(home).read_text()


def test_an_environment_from_an_earlier_onnxfix_is_checked_once_and_used(home, monkeypatch):
    install()
    (home / "ready").write_text("")
    assert install() == []
    monkeypatch.setattr(integrity, "execute", lambda *_, **__: pytest.fail("it was imported again"))
    assert wheels.cached_release(VERSION, gpu=False)


def test_a_damaged_null_device_is_not_sound(tmp_path):
    def execute(program, *arguments):
        if program == "gcc":
            arguments[-1].write_text("code")
        return "[libcudart.so.12]" if "-d" in arguments else ""

    null_device.build([tmp_path / "provider.so"], folder := tmp_path / "device", execute)
    assert null_device.is_sound(folder)
    (folder / "libcudart.so.12").write_text("")
    assert not null_device.is_sound(folder)


def test_a_stalled_index_and_a_held_lock_end_at_the_time_limit(home, stalled):
    with pytest.raises(Unavailable, match="did not finish within 2 s"):
        install(timeout=2)
    assert not home.exists()
    with FileLock(f"{home}.lock"), pytest.raises(Unavailable, match="another onnxfix"):
        install(timeout=0.2)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such signals")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("command", [["repair", "zoo/a.onnx"], ["batch", "zoo"]])
def test_a_signal_ends_uv_and_leaves_nothing(command, number, home, stalled):
    saved(dense(8), Path("zoo/a.onnx"))
    main = "import signal; signal.signal(2, signal.default_int_handler); from onnxfix.cli import main; main()"
    process = psutil.Popen([sys.executable, "-c", main, *command, "out", "-t", f"cpu@{VERSION}"])
    with process, stalled.accept()[0]:
        family = process.children(recursive=True)
        assert not any("s3cret" in " ".join(member.cmdline()) for member in family)
        process.send_signal(number)
        assert process.wait(20) == 128 + number
    assert all(member.status() == psutil.STATUS_ZOMBIE for member in psutil.wait_procs(family, 1)[1])
    assert not home.exists()


def test_batch_announces_an_installation_once_though_each_worker_tries_it(cli, home):
    for name in "ab":
        saved(dense(8), Path(f"zoo/{name}.onnx"))
    err = cli("batch", "zoo", "out", "-t", "cpu@1.17.9", "--jobs", 2).err
    assert err.count("Installing onnxruntime 1.17.9") == 1


def test_batch_keeps_its_time_limit_while_installing(cli, home, stalled):
    saved(dense(8), Path("zoo/a.onnx"))
    code, out, err = cli("batch", "zoo", "out", "-t", f"cpu@{VERSION}", "--time-limit", 25)
    assert code == 2 and "did not finish within 25 s" in out
    assert err.index("Installing") < err.index("[1/1]") and not home.exists()


def test_the_command_lists_and_clears_only_what_onnxfix_made(cli, home):
    install()
    others = [home.with_name(name) / "notes.txt" for name in ("mine", "onnxruntime-1.18.0")]
    for other in others:
        other.parent.mkdir()
        other.write_text("mine")
    with pytest.raises(Unavailable, match="not made by onnxfix"):
        wheels.install_release("1.18.0", gpu=False)
    code, out, _ = cli("cache")
    assert code == 0 and home.name in out and "kB" in out and str(home.parent) in out and "1.18.0" not in out
    with FileLock(f"{home}.lock"):
        assert cli("cache", "--clear").code == 2 and home.exists()
    assert cli("cache", "--clear").code == 0
    assert sorted(cache.folder().iterdir()) == [other.parent for other in others] and all(map(Path.exists, others))


def test_telemetry_is_off_in_every_process(tmp_path, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "0")
    setting = "__import__('os').environ['ORT_DISABLE_TELEMETRY']"
    assert tools.execute(sys.executable, "-c", f"print({setting})", deadline=tools.Deadline(60)).strip() == "1"
    script = tmp_path / "script.py"
    script.write_text(f"from onnxfix.runtimes.channel import serve\ndef ask(): return {setting}\nserve(ask)")
    with Child("it", Path(sys.executable), script, {}, 60, None) as child:
        assert child.call("ask") == "1"


@pytest.mark.parametrize(
    ("target", "said"),
    [
        *((f"cuda@{version}", "version of CUDA") for version in ("11.8", "12", "12.4+", "12.x", "cu118", "sm_86")),
        ("cuda-graph@12.1.1", "version of CUDA"),
        *((target, "not a release") for target in ("cpu@2.0", "cpu@12.4", "cuda@17", "webgpu@32.0", "cuda@latest")),
    ],
)
def test_a_number_that_is_no_release_is_refused(target, said):
    with pytest.raises(onnxfix.OnnxfixError, match=said):
        onnxfix.check(dense(8), target)

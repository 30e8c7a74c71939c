import collections
import os
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings

from onnxfix.cli import main
from onnxfix.options import NAMED, VerifyOptions
from onnxfix.runtimes import RunFailure, Unavailable
from onnxfix.runtimes.ort.cuda import null_device
from onnxfix.runtimes.ort.process import OrtProcess
from onnxfix.runtimes.ort.webgpu import adapters
from onnxfix.runtimes.ort.wheels import install_release, on_null_device
from onnxfix.runtimes.pool import Pool
from tests.helpers import FIXTURES, NEWEST

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


Invocation = collections.namedtuple("Invocation", "code out err")


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs the command line in this process. An exception that would be a traceback fails the test."""
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def invoke(*arguments):
        monkeypatch.setattr(sys, "argv", ["onnxfix", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return Invocation(stop.value.code or 0, *capsys.readouterr())

    return invoke


@pytest.fixture(scope="session")
def release():
    """`release("1.17.1")` is that real release, with its CUDA provider on the null device."""
    runners = {}

    def runner(version):
        if reason := null_device.obstacle():
            pytest.skip(reason)
        if version not in runners:
            environment = install_release(version)
            try:
                runners[version] = OrtProcess(on_null_device(environment))
            except Unavailable as error:
                if "not onnxruntime-gpu" not in str(error):
                    raise
                pytest.skip("there is no onnxruntime-gpu for this platform")
        return runners[version]

    yield runner
    for started in runners.values():
        started.close()


@pytest.fixture(scope="session")
def pool():
    """Starts a runner as the command line would: `RUNTIMES["cpu"].start(pool, "1.17.1")`."""
    with Pool(VerifyOptions(prove=NAMED)) as started:
        yield started


@pytest.fixture(scope="session")
def gpu():
    """The installed ONNX Runtime, if it can run on a real GPU."""
    with OrtProcess() as runner:
        try:
            runner.place(FIXTURES / "cases" / "scatternd_opset16.onnx", "cuda")
        except RunFailure:
            pytest.skip("needs a GPU and onnxruntime-gpu")
        yield runner


@pytest.fixture(scope="session")
def webgpu():
    """The newest release with the real WebGPU plugin, on a GPU or a software adapter."""
    with OrtProcess(adapters.install(NEWEST, print)) as runner:
        try:
            adapters.working_adapter(runner)
        except Unavailable as reason:
            pytest.skip(f"WebGPU cannot run: {reason}")
        yield runner


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call():
    """A warm process serves only a call with the same environment, and this variable differs for each test."""
    os.environ.pop("PYTEST_CURRENT_TEST", None)


def pytest_collection_modifyitems(items):
    for item in items:
        for fixture, marker in (("release", "releases"), ("webgpu", "releases"), ("gpu", "cuda")):
            if fixture in item.fixturenames:
                item.add_marker(marker)

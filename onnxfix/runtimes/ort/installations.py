"""Finds the ONNX Runtime to use: the one in `--python`, the one beside onnxfix, or a release from the cache."""

import contextlib
from functools import partial

from onnxfix.runtimes import RunFailure, Unavailable
from onnxfix.runtimes.install.environments import Environment
from onnxfix.runtimes.ort import wheels
from onnxfix.runtimes.ort.process import HOST, OrtProcess
from onnxfix.runtimes.pool import Pool

NOT_INSTALLED = "ONNX Runtime is not installed. Install onnxfix with its [cpu] or [gpu] extra, or pass --prove"


def find(pool: Pool, version: str | None, provider: str = HOST.name) -> OrtProcess:
    """With a version: the one in `--python`, or else exactly that version. Without: one that is already installed."""
    if version is None:
        candidates = (own, users) if provider == HOST.name else (users, own)
        if installed := next(filter(None, (candidate(pool) for candidate in candidates)), None):
            return installed
        raise Unavailable(NOT_INSTALLED)
    if process := users(pool):
        return process
    if (process := own(pool)) and process.version == version and process.is_built_with(provider):
        return process
    gpu = provider != HOST.name  # the CPU wheel is a much smaller download
    install = partial(wheels.install_release, version, pool.options.progress, gpu=gpu)
    name = f"ORT {version}{' with CUDA' * gpu}"
    return started(pool, pool.environment(name, wheels.cached_release(version, gpu=gpu), install))


def started(pool: Pool, environment: Environment, *, tf32: bool = False) -> OrtProcess:
    """The worker process for this environment. Raises `Unavailable` if it cannot import ONNX Runtime."""

    def start() -> OrtProcess:
        process = OrtProcess(environment, tf32=tf32)
        try:
            _ = process.version  # the user's time limit is not meant for the import
        except RunFailure as failure:
            process.close()
            raise Unavailable(f"{environment.python} cannot run ONNX Runtime: {failure}") from failure
        return process

    return pool.once((OrtProcess, environment, tf32), start)


def own(pool: Pool) -> OrtProcess | None:
    with contextlib.suppress(Unavailable):
        return started(pool, Environment())
    return None


def users(pool: Pool) -> OrtProcess | None:
    with contextlib.suppress(Unavailable):
        return started(pool, environment) if (environment := pool.users_environment) else None
    return None

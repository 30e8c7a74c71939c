"""The record of what earlier runs finished: one JSON file for each model, in `OUT_DIR/.onnxfix/`."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import cloudpickle

from onnxfix._version import __version__
from onnxfix.batch.task import Outcome, Task
from onnxfix.errors import OnnxfixError
from onnxfix.folders import STAGING_PREFIX, STATE_FOLDER, walk
from onnxfix.legality import Target
from onnxfix.options import RepairOptions, VerifyOptions, plugin_modules
from onnxfix.report import as_json
from onnxfix.runtimes.registry import reference_runtime

FORMAT_VERSION = 1

Stamps = dict[str, list[int] | None]  # relative path -> size and modification time


def stamp(path: Path) -> list[int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]


def settings_digest(options: RepairOptions, checks: VerifyOptions | None, runtimes: Sequence[object] = ()) -> str:
    """A hash of all the settings that can change a model's result. `runtimes` identify those of the user's own."""
    target = Target.of(options)
    plain = dataclasses.replace(options, target=sorted(map(str, target.releases)), passes=())
    unprintable = _fingerprint([options.passes, dict(options.freeze_values)])
    settings = [__version__, target.names, plain, unprintable, list(map(repr, target.knowledge))]
    if plugin_modules(options):
        from onnxfix.plugins import plugged_in  # imports onnx, which most runs do not need here

        settings.append(_fingerprint(plugged_in(options)))
    if checks:
        bare = dataclasses.replace(checks, inputs=None, reference=None, progress=print, time_limit=0)
        settings += [
            reference_runtime().installed_version(),
            bare,
            runtimes,
            _fingerprint(checks.inputs),
            _fingerprint(checks.reference),
        ]
    return hashlib.sha256(repr(settings).encode()).hexdigest()


def _fingerprint(item: Any) -> object:
    """A value that changes when an option that is a file, a folder, an array or code changes."""
    if isinstance(item, str | os.PathLike):
        path = Path(item)
        return str(path), [stamp(path / file) for file in walk(path)] if path.is_dir() else stamp(path)
    if isinstance(item, list | tuple):
        return [_fingerprint(part) for part in item]
    code = getattr(getattr(item, "rewrite", None), "__code__", None)  # a pickle has only a function's name
    return hashlib.sha256(cloudpickle.dumps((item, code))).hexdigest()


class State:
    def __init__(self, in_dir: Path, out_dir: Path, settings: str) -> None:
        self._in, self._out, self._settings = in_dir, out_dir, settings

    def finished(self, task: Task) -> Outcome | None:
        """The earlier outcome, if the settings, the input and the output are all as they were."""
        record = self._read(task)
        try:
            if record["settings"] != self._settings:
                return None
            read = [self._in / name for name in record["read"]]
            written = [self._out / name for name in record["written"]]
            if [_stamps(self._in, read), _stamps(self._out, written)] != [record["read"], record["written"]]:
                return None
            return Outcome(as_json.to_report(record["report"]), tuple(read), tuple(written))
        except (KeyError, TypeError, AttributeError, OnnxfixError):
            return None

    def written_before(self, task: Task) -> set[Path]:
        """The files that an earlier run wrote for this model, and that nobody has changed since."""
        written = self._read(task).get("written")
        earlier = {self._out / name: was for name, was in written.items()} if isinstance(written, dict) else {}
        return {path for path, was in earlier.items() if stamp(path) == was and ".." not in path.parts
                if path.is_relative_to(self._out)}  # fmt: skip

    def owns_output(self, task: Task) -> bool:
        """Whether an earlier run wrote the model's output, and nobody has changed it or its data files since."""
        unchanged = self.written_before(task)
        if task.out not in unchanged:
            return False
        return all(
            path in unchanged or not stamp(path) for path in map(self._out.joinpath, self._read(task)["written"])
        )

    def forget(self, task: Task) -> None:
        self._path(task).unlink(missing_ok=True)

    def record(self, task: Task, outcome: Outcome, source_stamp: list[int] | None) -> None:
        """`source_stamp` is from before the work began, so that an edit during it is noticed."""
        content = {
            "format_version": FORMAT_VERSION,
            "settings": self._settings,
            "read": _stamps(self._in, outcome.read) | {task.name: source_stamp},
            "written": _stamps(self._out, outcome.written),
            "report": as_json.of_one(outcome.report),
        }
        path = self._path(task)
        path.parent.mkdir(exist_ok=True)
        aside = path.with_name(f"{STAGING_PREFIX}record")
        aside.write_text(json.dumps(content))
        aside.replace(path)

    def _path(self, task: Task) -> Path:
        return self._out / STATE_FOLDER / f"{hashlib.sha256(os.fsencode(task.name)).hexdigest()[:32]}.json"

    def _read(self, task: Task) -> dict[str, Any]:
        """The model's record.

        It is empty if missing, damaged or of a later format, and the model is then done again.
        """
        try:
            record = json.loads(self._path(task).read_bytes())
        except (OSError, ValueError):
            return {}
        return record if isinstance(record, dict) and record.get("format_version") == FORMAT_VERSION else {}


def _stamps(root: Path, paths: Iterable[Path]) -> Stamps:
    def name(path: Path) -> Path:  # no relative path leads to another Windows drive
        return Path(os.path.relpath(path, root)) if path.drive == root.drive else path

    return {name(path).as_posix(): stamp(path) for path in paths}

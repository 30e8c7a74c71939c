"""`repair_many`: repairs each model of a folder tree into another tree, and copies every other file."""

import contextlib
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Unpack

from filelock import FileLock, Timeout

from onnxfix import folders, hub
from onnxfix.batch import cluster, local, notices
from onnxfix.batch.state import State, settings_digest, stamp
from onnxfix.batch.task import Outcome, Task
from onnxfix.errors import OnnxfixError
from onnxfix.legality import Target
from onnxfix.options import CheckOptions, PathLike, Targets, split, verification_of
from onnxfix.report import Report
from onnxfix.report.report import BAD_INPUT, MISMATCH
from onnxfix.runtimes.install import cache

_SCRATCH = f"{folders.STAGING_PREFIX}scratch"
_SHARE_FOR_SEARCH = 0.75  # of the time limit. The rest is for verifying and writing the best result.


def repair_many(
    in_dir: PathLike,
    out_dir: PathLike,
    target: Targets = None,
    *,
    verify: bool = True,
    jobs: int | None = None,
    scheduler: str | None = None,
    on_progress: Callable[[Report, int, int], None] = lambda report, done, total: None,
    **options: Unpack[CheckOptions],
) -> list[Report]:
    """Repair every model under `in_dir` into `out_dir`, and copy the files beside them. Takes `repair`'s options.

    A model that is unreadable, crashes or outlasts `time_limit` seconds gets a report with an `error`, and stops
    nothing. Running again redoes only what changed.
    """
    wanted, given = split({"target": target, **options})
    out = Path(os.path.abspath(out_dir))  # noqa: PTH100, since links must not be resolved
    time_limit = given.time_limit
    if (jobs is not None and jobs < 1) or not time_limit > 0:
        raise OnnxfixError("the number of jobs and the time limit must be positive")
    searching = _SHARE_FOR_SEARCH * time_limit
    checks = verification_of(
        replace(given, progress=partial(notices.post, out / _SCRATCH), time_limit=searching), verify
    )
    if wanted.skip or wanted.passes or wanted.plugins:  # report a bad pass once here, not for each model
        from onnxfix.plugins import catalog_for

        catalog_for(wanted)
    if hub.is_address(in_dir):
        from onnxfix.files.reading import data_locations

        in_dir = hub.fetch_folder(str(in_dir), data_locations)
    source = Path(in_dir).absolute()
    if not source.is_dir():
        raise OnnxfixError(f"{in_dir} is not a folder. For one model, use `onnxfix repair`")
    _refuse_overlap(source, out)
    identities = []
    if checks and not scheduler and (checks.python or checks.needs_gpu or Target.of(wanted).needs_a_trial):
        from onnxfix.probing.examiner import identity_if_sound
        from onnxfix.runtimes.pool import Pool
        from onnxfix.verification.lineup import Lineup

        with Pool(replace(checks, progress=given.progress)) as pool:  # report a bad runner, --python or GPU once
            runners = Lineup(Target.of(wanted), pool).runners
            identities = [identity_if_sound(runner) for runner in runners if not runner.runtime.basis]
    state = State(source, out, settings_digest(wanted, checks, identities))
    # Temporary files go where a rerun can remove a killed run's, unless ONNX Runtime cannot open that path.
    scratch = out / _SCRATCH if str(out).isprintable() else None
    tasks = [
        Task(name.as_posix(), source / name, out / name, wanted, checks, time_limit, _size(source / name), scratch)
        for name in folders.models_in(source, without=out)
    ]

    with _locked(out), notices.relayed(out / _SCRATCH, given.progress), contextlib.ExitStack() as cleanup:
        cleanup.callback(cache.remove_unfinished)  # a worker may be killed in the middle of an installation
        stamps = {task.name: stamp(task.source) for task in tasks}
        earlier = {path for task in tasks for path in state.written_before(task)}
        outcomes = {
            task.name: _remove_stale_result(task, outcome, state) for task in tasks if (outcome := state.finished(task))
        }
        pending = [task for task in tasks if task.name not in outcomes]
        running = cluster.run(pending, scheduler, given.progress) if scheduler else local.run(pending, jobs or _cores())
        for task, outcome in cleanup.enter_context(contextlib.closing(running)):
            outcomes[task.name] = _remove_stale_result(task, outcome, state)
            if outcome.report.error is None:
                with contextlib.suppress(OSError):  # a full disk: without its record, the model is only done again
                    state.record(task, outcome, stamps[task.name])
            else:
                state.forget(task)
            on_progress(outcomes[task.name].report, len(outcomes), len(tasks))
        written = {path for outcome in outcomes.values() for path in outcome.written}
        needed = written | _needed_by_other_models(out, written)
        for outdated in earlier - needed:
            outdated.unlink(missing_ok=True)
        read = {Path(os.path.normpath(path)) for outcome in outcomes.values() for path in outcome.read}
        failures = list(_copy_other_files(source, out, read, needed))
    return [outcomes[task.name].report for task in tasks] + failures


def _remove_stale_result(task: Task, outcome: Outcome, state: State) -> Outcome:
    """If the model failed, remove its earlier output, which would look current. The caller removes its data files."""
    if outcome.report.exit_code not in (BAD_INPUT, MISMATCH) or stamp(task.out) is None:
        return outcome
    stays = f"{task.out} is not a result of this run. It stays, since"
    note = f"{stays} onnxfix has no record of writing it as it now is."
    if state.owns_output(task):
        try:
            task.out.unlink()
            note = f"The earlier result, {task.out}, was removed."
        except OSError as error:
            note = f"{stays} it cannot be removed: {error.strerror}."
    return replace(outcome, report=replace(outcome.report, notes=(*outcome.report.notes, note)))


def _refuse_overlap(source: Path, out: Path) -> None:
    def entry(path: Path) -> Path:
        return path.parent.resolve() / path.name

    advice = "Choose another folder for the results"
    if source.resolve().is_relative_to(out.resolve()):
        raise OnnxfixError(f"{out} holds the input. {advice}")
    is_foreign = out.is_dir() and not (out / folders.STATE_FOLDER).exists() and any(out.iterdir())
    if is_foreign and out.resolve().is_relative_to(source.resolve()):
        raise OnnxfixError(f"{out} is a part of the input. {advice}")
    names = list(folders.walk(source, without=out))
    inputs = {place for name in names for place in (entry(source / name), Path(os.path.realpath(source / name)))}
    if clash := next((out / name for name in names if entry(out / name) in inputs), None):
        raise OnnxfixError(f"a link makes {clash} a part of the input. {advice}")


def _needed_by_other_models(out: Path, written: set[Path]) -> set[Path]:
    """The models in `out` that this run did not write, and their data files. None of these may be removed."""
    needed = {out / name for name in folders.walk(out) if folders.is_model(name)} - written
    for model in list(needed):
        from onnxfix.files.reading import data_locations  # imports onnx, which most runs do not need here

        with contextlib.suppress(OnnxfixError, OSError):
            needed |= {Path(os.path.normpath(model.parent / location)) for location in data_locations(model)}
    return needed


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _size(model: Path) -> int:
    """The size of a model and its data files, which are found by their usual names without opening the model."""
    files = (model, model.with_name(f"{model.name}.data"), model.with_name(f"{model.name}_data"))
    return sum(found[0] for found in map(stamp, files) if found)


@contextlib.contextmanager
def _locked(out: Path) -> Iterator[None]:
    """Keep other runs out of the folder, and clear away what killed workers staged there."""
    try:
        (out / folders.STATE_FOLDER).mkdir(parents=True, exist_ok=True)
        with FileLock(out / folders.STATE_FOLDER / "lock", timeout=0):
            _clear_leftovers(out)
            try:
                (out / _SCRATCH).mkdir(exist_ok=True)
                yield
            finally:
                _clear_leftovers(out)
    except Timeout as error:
        raise OnnxfixError(f"another onnxfix is writing to {out}") from error
    except OSError as error:
        raise OnnxfixError(f"cannot write to {out}: {error.strerror}") from error


def _clear_leftovers(out: Path) -> None:
    for leftover in list(out.rglob(f"{folders.STAGING_PREFIX}*")):
        if leftover.is_dir():
            shutil.rmtree(leftover, ignore_errors=True)
        else:
            leftover.unlink(missing_ok=True)


def _copy_other_files(source: Path, out: Path, read: set[Path], needed: set[Path]) -> Iterator[Report]:
    """Copy all files but models and their data files. Yields a report for each file that cannot be copied."""
    for name in folders.walk(source, without=out):
        original, copy = source / name, out / name
        if folders.is_model(name) or Path(os.path.normpath(original)) in read or copy in needed:
            continue
        try:
            if stamp(copy) is None or stamp(original) != stamp(copy):
                copy.parent.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryDirectory(prefix=folders.STAGING_PREFIX, dir=copy.parent) as folder:
                    aside = Path(shutil.copy2(original, folder))
                    aside.chmod(aside.stat().st_mode | stat.S_IWUSR)  # else Windows could not replace it next time
                    aside.replace(copy)
        except OSError as error:
            yield Report(command="repair", source=name.as_posix(), error=f"cannot copy it: {error.strerror or error}")

"""The commands of the `onnxfix` program."""

import atexit
import gc
import io
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from onnxfix import folders, hub
from onnxfix._version import __version__
from onnxfix.cli import flags, output, progress
from onnxfix.cli.flags import Device, Format, as_keywords
from onnxfix.errors import BrokenRunner, OnnxfixError
from onnxfix.legality import Target
from onnxfix.options import DEFAULT_TIME_LIMIT, DEFAULT_TIMEOUT, split, verification_of
from onnxfix.report import wording
from onnxfix.report.report import BAD_INPUT, MET, PROBLEMS_REMAIN, Report

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"onnxfix {__version__}")
        raise typer.Exit


@app.callback()
def _onnxfix(
    version: Annotated[
        bool, flags.switch(typer.Option, "--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Make an ONNX model load, stay on the GPU and give the same answers on the runtime that you deploy.

    Exit codes: 0 the target is met, 1 problems remain, 2 bad usage or input, 3 verification found a difference.
    """


@app.command()
def repair(
    model: Annotated[str, typer.Argument(metavar="IN", help="A model file, or hf://owner/repo/file.")],
    out: Annotated[str, typer.Argument(metavar="OUT", help="The file or folder to write. It may be IN.")],
    target: flags.Target = None,
    runner: flags.Runner = None,
    command: flags.Command = None,
    allow_lossy: flags.AllowLossy = False,
    float16: flags.Float16 = False,
    block_size: flags.BlockSize = None,
    freeze_initializers: flags.FreezeInitializers = False,
    freeze_shape: flags.FreezeShapes = None,
    freeze_value: flags.FreezeValues = None,
    outputs: flags.Outputs = None,
    data_root: flags.DataRoot = None,
    skip: flags.Skip = None,
    plugins: flags.Plugins = None,
    custom_ops: flags.CustomOps = None,
    verify: flags.Verify = True,
    prove: flags.Prove = None,
    python: flags.Python = None,
    device: flags.DeviceFlag = Device.AUTO,
    require_verified: flags.RequireVerified = False,
    inputs: flags.Inputs = None,
    shape: flags.Shape = None,
    seed: flags.Seed = 0,
    atol: flags.Atol = None,
    rtol: flags.Rtol = None,
    reference: flags.Reference = None,
    save_repro: flags.SaveRepro = None,
    timeout: flags.Timeout = DEFAULT_TIMEOUT,
    time_limit: flags.TimeLimit = DEFAULT_TIME_LIMIT,
    form: flags.FormatFlag = Format.TEXT,
    page: flags.ReportFlag = None,
    debug: flags.Debug = False,
) -> None:
    """Repair a model, verify the result, and write it."""
    keywords = as_keywords(locals(), "model", "out", "verify")
    from onnxfix.driver import commands
    from onnxfix.runtimes.pool import Pool

    with progress.of_stages() as show, Pool() as pool:
        options, pool.options = split(keywords | {"progress": show})
        verification = verification_of(pool.options, verify)
        report, *_ = commands.repair_to_file(model, out, options, pool if verification else None)
    output.finish([report], form, page)


@app.command()
def check(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help="Model files, folders or hf:// addresses.")],
    target: flags.Target = None,
    runner: flags.Runner = None,
    command: flags.Command = None,
    allow_lossy: flags.AllowLossy = False,
    block_size: flags.BlockSize = None,
    data_root: flags.DataRoot = None,
    skip: flags.Skip = None,
    plugins: flags.Plugins = None,
    custom_ops: flags.CustomOps = None,
    prove: flags.Prove = None,
    python: flags.Python = None,
    device: flags.DeviceFlag = Device.AUTO,
    inputs: flags.Inputs = None,
    shape: flags.Shape = None,
    timeout: flags.Timeout = DEFAULT_TIMEOUT,
    time_limit: flags.TimeLimit = DEFAULT_TIME_LIMIT,
    form: flags.FormatFlag = Format.TEXT,
    page: flags.ReportFlag = None,
    debug: flags.Debug = False,
) -> None:
    """Say what keeps models from meeting the target. Changes nothing, and installs nothing unasked."""
    keywords = as_keywords(locals(), "models")
    from onnxfix.driver import commands
    from onnxfix.plugins import catalog_for
    from onnxfix.runtimes.pool import Pool

    paths, reports = list(_expand(models)), []
    with progress.of_stages() as show, Pool() as pool:
        options, pool.options = split(keywords | {"progress": show})
        Target.of(options), catalog_for(options)  # report bad usage once, not for each model
        for path in paths:
            show(f"Checking {wording.printable(path)}")
            try:
                reports.append(commands.check(path, options, pool))
            except OnnxfixError as error:
                if len(paths) == 1 or isinstance(error, BrokenRunner):
                    raise
                reports.append(Report(command="check", source=path, error=str(error)))
    output.finish(reports, form, page, many=True)


def _expand(given: list[str]) -> Iterator[str]:
    from onnxfix.files.reading import data_locations

    for name in given:
        is_remote = hub.is_address(name) and not folders.is_model(Path(name))
        path = hub.fetch_folder(name, data_locations) if is_remote else Path(name)
        yield from (str(path / model) for model in folders.models_in(path)) if path.is_dir() else [name]


@app.command()
def verify(
    original: Annotated[str, typer.Argument(metavar="ORIGINAL")],
    repaired: Annotated[str, typer.Argument(metavar="REPAIRED")],
    target: flags.Target = None,
    runner: flags.Runner = None,
    command: flags.Command = None,
    allow_lossy: flags.AllowLossy = False,
    block_size: flags.BlockSize = None,
    freeze_value: flags.FreezeValues = None,
    outputs: flags.Outputs = None,
    data_root: flags.DataRoot = None,
    prove: flags.Prove = None,
    python: flags.Python = None,
    device: flags.DeviceFlag = Device.AUTO,
    require_verified: flags.RequireVerified = False,
    inputs: flags.Inputs = None,
    shape: flags.Shape = None,
    seed: flags.Seed = 0,
    atol: flags.Atol = None,
    rtol: flags.Rtol = None,
    reference: flags.Reference = None,
    save_repro: flags.SaveRepro = None,
    timeout: flags.Timeout = DEFAULT_TIMEOUT,
    form: flags.FormatFlag = Format.TEXT,
    page: flags.ReportFlag = None,
    debug: flags.Debug = False,
) -> None:
    """Run two models on the same inputs, and compare their outputs."""
    keywords = as_keywords(locals(), "original", "repaired")
    from onnxfix.driver import commands
    from onnxfix.runtimes.pool import Pool

    with progress.of_stages() as show, Pool() as pool:
        options, pool.options = split(keywords | {"progress": show})
        report = commands.verify(original, repaired, options, pool)
    output.finish([report], form, page)


@app.command()
def batch(
    in_dir: Annotated[str, typer.Argument(metavar="IN_DIR", help="A folder, or hf://owner/repo.")],
    out_dir: Annotated[Path, typer.Argument(metavar="OUT_DIR")],
    jobs: Annotated[
        int | None, typer.Option("--jobs", "-j", metavar="N", help="Worker processes; by default, one a core.")
    ] = None,
    scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
    target: flags.Target = None,
    runner: flags.Runner = None,
    command: flags.Command = None,
    allow_lossy: flags.AllowLossy = False,
    float16: flags.Float16 = False,
    block_size: flags.BlockSize = None,
    freeze_initializers: flags.FreezeInitializers = False,
    freeze_shape: flags.FreezeShapes = None,
    freeze_value: flags.FreezeValues = None,
    outputs: flags.Outputs = None,
    data_root: flags.DataRoot = None,
    skip: flags.Skip = None,
    plugins: flags.Plugins = None,
    custom_ops: flags.CustomOps = None,
    verify: flags.Verify = True,
    prove: flags.Prove = None,
    python: flags.Python = None,
    device: flags.DeviceFlag = Device.AUTO,
    require_verified: flags.RequireVerified = False,
    seed: flags.Seed = 0,
    atol: flags.Atol = None,
    rtol: flags.Rtol = None,
    timeout: flags.Timeout = DEFAULT_TIMEOUT,
    time_limit: flags.TimeLimit = DEFAULT_TIME_LIMIT,
    form: flags.FormatFlag = Format.TEXT,
    page: flags.ReportFlag = None,
    debug: flags.Debug = False,
) -> None:
    """Repair a tree of models into another, with the files beside them. A rerun redoes only what changed."""
    keywords = as_keywords(locals())
    from onnxfix.batch import repair_many

    with progress.of_models() as (on_progress, on_notice):
        reports = repair_many(**keywords, on_progress=on_progress, progress=on_notice)
    output.finish(reports, form, page, many=True, brief=True)


@app.command()
def learn(
    out: Annotated[Path, typer.Argument(metavar="PROFILE.json", help="The file to write.")],
    target: Annotated[
        list[str] | None, typer.Option("--target", "-t", metavar="PROVIDER", help="Such as DmlExecutionProvider.")
    ] = None,
    runner: flags.Runner = None,
    command: flags.Command = None,
    python: flags.Python = None,
    timeout: flags.Timeout = DEFAULT_TIMEOUT,
    time_limit: flags.TimeLimit = DEFAULT_TIME_LIMIT,
    debug: flags.Debug = False,
) -> None:
    """Try ONNX's operators in a runtime, and write a profile that serves as a --target on any machine."""
    keywords = as_keywords(locals(), "out")
    from onnxfix.driver import learning
    from onnxfix.runtimes.pool import Pool

    with progress.of_stages() as show, Pool() as pool:
        options, pool.options = split(keywords | {"progress": show})
        content = learning.learn(out, options, pool)
    print(wording.printable(wording.learned(content, out)))
    raise typer.Exit(MET if content["complete"] else PROBLEMS_REMAIN)


@app.command()
def explain(
    words: Annotated[list[str] | None, typer.Argument(metavar="[PASS | MESSAGE]", show_default=False)] = None,
) -> None:
    """Describe a pass, or say what a runtime's error message means. Without either, list the passes."""
    from onnxfix.cli import reference

    raise typer.Exit(reference.explain(" ".join(words or ())))


@app.command()
def targets() -> None:
    """List the targets, and the ONNX Runtime releases that onnxfix knows."""
    from onnxfix.cli import reference

    reference.targets()


@app.command()
def cache(clear: Annotated[bool, flags.switch(typer.Option, "--clear", help="Remove them.")] = False) -> None:
    """List the runtimes that onnxfix has installed and the facts that it has learned, with their sizes."""
    from onnxfix.cli import reference

    reference.cache(clear)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a model's names need not fit the terminal's encoding
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # so that staged files are removed
    gc.set_threshold(100_000)  # importing makes many objects, and no garbage
    atexit.register(gc.freeze)  # skip the last garbage collection, which is slow for a large graph
    try:
        app(prog_name="onnxfix")
    except OnnxfixError as error:
        lines = str(error).split("\n") if isinstance(error, BrokenRunner) else [str(error)]
        print("onnxfix:", "\n".join(map(wording.printable, lines)), file=sys.stderr)
        sys.exit(BAD_INPUT)

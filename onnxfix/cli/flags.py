"""The options that several commands share."""

import ast
import enum
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from onnxfix import folders
from onnxfix.errors import OnnxfixError
from onnxfix.options import NAMED


class Format(enum.StrEnum):
    TEXT = "text"
    JSON = "json"
    GITHUB = "github"


class Device(enum.StrEnum):
    AUTO = "auto"
    CUDA = "cuda"
    CPU = "cpu"


def _panel(title: str | None) -> Callable[..., Any]:
    """Makes the options of one group in `--help`. The group without a title comes first."""
    return partial(typer.Option, rich_help_panel=title, show_default=False)


_common, _runtime, _interface = _panel(None), _panel("Another runtime"), _panel("Changing the interface")
_passes, _verify, _output = _panel("Passes and files"), _panel("Verification"), _panel("Output")


def switch(declare: Callable[..., Any], *names: str, **settings: Any) -> Any:
    """An option that takes no value. Typer would show `<bool>` after it, as if it took one."""
    return declare(*names, metavar="", **settings)


Target = Annotated[
    list[str] | None,
    _common(
        "--target",
        "-t",
        metavar="T",
        help="Where the model has to run: cuda@1.17, cpu@1.20+, webgpu, tensorrt, opencv, openvino, qnn and others "
        "that `onnxfix targets` lists. The default, portable, is ONNX Runtime on the CPU and on CUDA. Repeatable.",
    ),
]
Runner = Annotated[
    list[Path] | None, _runtime("--runner", metavar="FILE.py", help="Target the runtime that this file's run() uses.")
]
Command = Annotated[
    list[str] | None, _runtime("--command", metavar="'tool {model}'", help="Target a program that has to exit with 0.")
]
AllowLossy = Annotated[
    bool, switch(_common, "--allow-lossy", help="Allow repairs that change the numbers beyond rounding.")
]
Float16 = Annotated[
    bool,
    switch(_common, "--float16", help="Convert to float16, except where that would change the answers. It is lossy."),
]
BlockSize = Annotated[
    int | None,
    _passes(metavar="8|16", help="For a model that ORT saved with blocked channels (NCHWc): that CPU's block size."),
]
FreezeInitializers = Annotated[
    bool, switch(_interface, "--freeze-initializers", help="Stop listing initializers as inputs.")
]
FreezeShapes = Annotated[
    list[str] | None,
    _common("--freeze-shape", metavar="NAME=1x3x224x224", help="Fix an input's shape, or a dimension. Repeatable."),
]
FreezeValues = Annotated[
    list[str] | None,
    _interface(
        "--freeze-value", metavar="NAME=16000", help="Make an input a constant, and fold what follows. Repeatable."
    ),
]
Outputs = Annotated[list[str] | None, _interface(metavar="NAME", help="Keep only what this tensor needs. Repeatable.")]
DataRoot = Annotated[Path | None, _passes(metavar="FOLDER", help="Also allow external data from this folder.")]
Skip = Annotated[list[str] | None, _passes(metavar="PASS", help="Turn a pass off. Repeatable.")]

Plugins = Annotated[
    list[str] | None,
    _passes("--plugin", metavar="MODULE", help="Load your own passes from a module or file. Repeatable."),
]
CustomOps = Annotated[
    list[str] | None, _passes("--custom-op", metavar="DOMAIN::OP", help="Your own library supplies this. Repeatable.")
]
Debug = Annotated[
    bool, switch(_output, "--debug", help="Show internal errors' tracebacks, and why each pass declined.")
]

Verify = Annotated[
    bool, switch(_verify, "--verify/--no-verify", help="Run the result against the original (the default).")
]
Inputs = Annotated[
    list[Path] | None,
    _common(metavar="PATH", help="Real inputs to verify with: an .npz file or a test_data_set folder. Repeatable."),
]
Shape = Annotated[
    list[str] | None, _verify(metavar="NAME=1x3x224x224", help="An input's shape, or a dimension's size.")
]
Seed = Annotated[int, _verify(help="The seed of generated inputs.")]
Atol = Annotated[float | None, _verify(help="An absolute tolerance, in place of onnxfix's own.")]
Rtol = Annotated[float | None, _verify(help="A relative tolerance, in place of onnxfix's own.")]
Reference = Annotated[str | None, _verify(metavar="MODEL", help="Stands in for an original that cannot run.")]
DeviceFlag = Annotated[
    Device, _verify(help="auto uses a GPU if there is one; cuda insists on it.", case_sensitive=False)
]
Prove = Annotated[
    bool | None,
    switch(
        _verify,
        "--prove/--no-prove",
        help="By default a named target is installed and tried, and a range at its oldest release. --prove tries both "
        "ends, and portable's too. --no-prove installs nothing.",
    ),
]
Python = Annotated[str | None, _runtime(metavar="PATH", help="Try the model, or run --runner, in this environment.")]
TimeLimit = Annotated[
    float, _verify(metavar="SECONDS", help="For each model (1800). The best result by then is written.")
]
RequireVerified = Annotated[bool, switch(_verify, "--require-verified", help="Exit 1 unless verification passes.")]
SaveRepro = Annotated[Path | None, _verify(metavar="DIR", help="On a mismatch, save the diverging piece here.")]
Timeout = Annotated[
    float,
    _verify(metavar="SECONDS", help="The limit for each call into a runtime (300), and for installing one (1800)."),
]


def _html_file(page: Path | None) -> Path | None:
    """Check `--report` before any work is done. It must end in .html, so that a mistake cannot overwrite a model."""
    if page is None:
        return None
    try:
        if page.suffix.lower() not in (".html", ".htm") or page.is_dir():
            raise OnnxfixError(f"--report takes the name of an .html file, not {page}")
        folders.folder_beside(page).cleanup()
    except OSError as error:
        raise OnnxfixError(f"cannot write {page}: {error.strerror}") from error
    return page


FormatFlag = Annotated[
    Format, _output("--format", case_sensitive=False, help="text by default. github annotates a CI run.")
]
ReportFlag = Annotated[
    Path | None, _output("--report", metavar="OUT.html", callback=_html_file, help="Also write a web page.")
]


def as_keywords(given: dict[str, Any], *own: str) -> dict[str, Any]:
    """Turn a command's parameters into the API's keyword arguments, leaving out `own` and the output options."""
    keywords = {
        name: value
        for name, value in given.items()
        if name not in (*own, "form", "page") and value not in (None, (), [])
    }
    keywords.setdefault("prove", NAMED)
    for name in keywords.keys() & {"runner", "command"}:
        keywords[name], *others = keywords[name]
        if others:
            raise OnnxfixError(f"--{name} can be given once. For more runtimes, learn a profile of each")
    for parameter, keyword in ("shape", "shapes"), ("freeze_shape", "freeze_shapes"):
        if texts := keywords.pop(parameter, None):
            keywords[keyword] = dict(_shape(text, f"--{parameter.replace('_', '-')}") for text in texts)
    if texts := keywords.pop("freeze_value", None):
        keywords["freeze_values"] = dict(map(_value, texts))
    return keywords


def _value(text: str) -> tuple[str, Any]:
    """A number, true or false, or a list of those as Python or JSON writes it. Anything else is a string."""
    name, _, value = (part.strip() for part in text.rpartition("="))
    if not (name and value):
        raise OnnxfixError(f"--freeze-value takes NAME=16000, NAME=true or NAME=0.5,1,2, not {text!r}")
    try:
        return name, ast.literal_eval(re.sub(r"(?i)\b(true|false)\b", lambda word: word[0].title(), value))
    except (SyntaxError, ValueError, TypeError):
        return name, value


def _shape(text: str, flag: str) -> tuple[str, int | tuple[int, ...]]:
    match = re.fullmatch(r"\s*(.+?)\s*[=:]\s*[\[(]?\s*(\d{1,9}(?:\s*[xX,]\s*\d{1,9})*)\s*[\])]?\s*", text, re.ASCII)
    if not match:
        raise OnnxfixError(f"{flag} takes NAME=1x3x224x224 or DIMENSION=8, not {text!r}")
    sizes = tuple(map(int, re.findall(r"\d+", match[2])))
    return match[1], sizes if len(sizes) > 1 else sizes[0]

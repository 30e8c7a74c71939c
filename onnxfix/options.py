"""What a user can ask for. The command line's flags and the API's keyword arguments are these fields."""

import importlib.metadata
import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cache
from numbers import Integral, Real
from typing import Any, TypedDict

from onnxfix.errors import OnnxfixError

BLOCK_SIZES = (8, 16)
DEVICES = ("auto", "cuda", "cpu")
NAMED = "named"  # the command line's default for `prove`
DEFAULT_TIMEOUT = 300.0  # seconds for one call into ONNX Runtime
DEFAULT_TIME_LIMIT = 1800.0  # seconds for one model

PathLike = str | os.PathLike[str]
Targets = PathLike | Sequence[PathLike] | None
Inputs = PathLike | Mapping[str, Any] | Sequence[PathLike | Mapping[str, Any]]


class Notice(str):
    """A `progress` message that must stay on the screen, where others are overwritten by the next."""


@dataclass(frozen=True, kw_only=True)
class RepairOptions:
    target: Targets = None  # `portable`, unless there is a runner or a command
    runner: PathLike | None = None
    command: str | Sequence[str] | None = None
    allow_lossy: bool = False
    float16: bool = False
    block_size: int | None = None
    freeze_initializers: bool = False
    freeze_shapes: Mapping[str, int | Sequence[int]] = field(default_factory=dict)  # by input or by dimension name
    freeze_values: Mapping[str, Any] = field(default_factory=dict)  # by input
    outputs: Sequence[str] = ()  # the tensors to keep; by default, the model's own outputs
    data_root: PathLike | None = None
    passes: Sequence[Any] = ()  # each a Pass or an onnxscript RewriteRule
    skip: Sequence[str] = ()
    plugins: Sequence[str] = ()  # modules that define passes
    custom_ops: Sequence[str] = ()  # each DOMAIN::OP
    debug: bool = False

    def __post_init__(self) -> None:
        _require(
            self,
            target=Collection | os.PathLike | None,
            skip=Collection,
            passes=Iterable,
            data_root=str | os.PathLike | None,
        )
        _require(self, runner=str | os.PathLike | None, command=Sequence | None)
        if "" in (self.runner, self.command):
            raise OnnxfixError("--runner and --command cannot be empty")
        _require(self, plugins=Collection, custom_ops=Collection, freeze_shapes=Mapping)
        object.__setattr__(
            self, "freeze_shapes", {name: _sizes(name, given) for name, given in self.freeze_shapes.items()}
        )
        _require(self, freeze_values=Mapping, outputs=Collection)
        object.__setattr__(self, "outputs", (self.outputs,) if isinstance(self.outputs, str) else tuple(self.outputs))
        if self.float16:
            object.__setattr__(self, "allow_lossy", True)
        for name in names_in(self.custom_ops):
            if not re.fullmatch(r"\S+::\S+", name):
                raise OnnxfixError(f"a custom operator is named as DOMAIN::OP, not {name!r}")
        if self.block_size not in (None, *BLOCK_SIZES):
            raise OnnxfixError(f"the block size is 8 or 16, not {self.block_size}")


@dataclass(frozen=True, kw_only=True)
class VerifyOptions:
    inputs: Inputs | None = None
    shapes: Mapping[str, int | Sequence[int]] = field(default_factory=dict)  # by input or by dimension name
    seed: int = 0
    atol: float | None = None
    rtol: float | None = None
    reference: Any = None
    device: str = "auto"
    prove: bool | str | None = None  # None uses a named target if it is cached; NAMED also installs it
    python: PathLike | None = None
    runner: PathLike | None = None
    command: str | Sequence[str] | None = None
    time_limit: float = DEFAULT_TIME_LIMIT
    require_verified: bool = False
    save_repro: PathLike | None = None
    timeout: float = DEFAULT_TIMEOUT
    progress: Callable[[str], None] = lambda message: None

    def __post_init__(self) -> None:
        _require(
            self, shapes=Mapping, seed=Integral, atol=Real | None, rtol=Real | None, timeout=Real, progress=Callable
        )
        parts = self.inputs if isinstance(self.inputs, list | tuple) else [self.inputs]
        if self.inputs is not None and not all(isinstance(part, str | os.PathLike | Mapping) for part in parts):
            raise OnnxfixError("inputs is a path, a dict of arrays by input name, or a list of those")
        if self.prove not in (None, NAMED):
            object.__setattr__(self, "prove", bool(self.prove))
        if self.device not in DEVICES:
            raise OnnxfixError(f"the device is auto, cuda or cpu, not {self.device!r}")
        for name in ("atol", "rtol", "seed", "timeout"):
            number = getattr(self, name)
            if number is not None and not 0 <= number < math.inf:
                raise OnnxfixError(f"{name} cannot be {number}")
        if not (isinstance(self.time_limit, Real) and self.time_limit >= 0):
            raise OnnxfixError(f"the time limit cannot be {self.time_limit!r}")

    @property
    def may_use_gpu(self) -> bool:
        return self.device != "cpu"

    @property
    def needs_gpu(self) -> bool:
        return self.device == "cuda"


class Options(TypedDict, total=False):
    """The API's further keyword arguments, for editors and type checkers."""

    float16: bool
    freeze_initializers: bool
    freeze_shapes: Mapping[str, int | Sequence[int]]
    freeze_values: Mapping[str, Any]
    outputs: Sequence[str]
    data_root: PathLike | None
    passes: Sequence[Any]
    skip: Sequence[str]
    plugins: Sequence[str]
    custom_ops: Sequence[str]
    debug: bool
    inputs: Inputs | None
    shapes: Mapping[str, int | Sequence[int]]
    seed: int
    atol: float | None
    rtol: float | None
    reference: Any
    device: str
    prove: bool | None
    python: PathLike | None
    runner: PathLike | None
    command: str | Sequence[str] | None
    require_verified: bool
    save_repro: PathLike | None
    timeout: float
    time_limit: float
    progress: Callable[[str], None]


class CheckOptions(Options, total=False):
    allow_lossy: bool
    block_size: int | None


class VerifyKeywords(CheckOptions, total=False):
    target: Targets


def names_in(given: PathLike | Sequence[PathLike]) -> list[str]:
    """The names as a list. A single string counts as a list of one."""
    return [os.fspath(given)] if isinstance(given, str | os.PathLike) else [os.fspath(name).strip() for name in given]


def _sizes(name: str, given: object) -> tuple[int, ...]:
    sizes = tuple(given) if isinstance(given, Iterable) else (given,)
    if not all(isinstance(size, Integral) and 0 <= int(size) < 2**31 for size in sizes):
        raise OnnxfixError(f"freeze_shapes takes a size or a shape for {name}, not {given!r}")
    return tuple(map(int, sizes))


def plugin_modules(options: RepairOptions) -> list[str]:
    return list(dict.fromkeys([*names_in(options.plugins), *_installed_plugins()]))


@cache
def _installed_plugins() -> list[str]:
    return [entry.module for entry in importlib.metadata.entry_points(group="onnxfix.plugins")]


def _require(options: object, **kinds: Any) -> None:
    for name, kind in kinds.items():
        if not isinstance(given := getattr(options, name), kind):
            raise OnnxfixError(f"{name} cannot be {given!r}")


def split(given: Mapping[str, Any]) -> tuple[RepairOptions, VerifyOptions]:
    """Sort keyword arguments into the two kinds of option."""
    repair, verify = ({option.name for option in fields(kind)} for kind in (RepairOptions, VerifyOptions))
    if unknown := sorted(given.keys() - repair - verify):
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}")
    return (
        RepairOptions(**{name: value for name, value in given.items() if name in repair}),
        VerifyOptions(**{name: value for name, value in given.items() if name in verify}),
    )


def verification_of(checks: VerifyOptions, verify: bool) -> VerifyOptions | None:
    """Return `checks`, or None if verification is off. Raises if it is off and another option needs it."""
    if not verify and (checks.prove is True or checks.python or checks.require_verified or checks.needs_gpu):
        raise OnnxfixError("--no-verify contradicts --prove, --python, --require-verified and --device cuda")
    return checks if verify else None

"""What onnxfix has to know about a way to run models. Each folder in `providers/` defines one."""

import abc
import enum
from typing import TYPE_CHECKING, NamedTuple

from onnxfix.errors import OnnxfixError
from onnxfix.tables import Kernel, Release, Schema, Signature

if TYPE_CHECKING:
    from pathlib import Path

    import onnx_ir as ir

    from onnxfix.runtime import Environment, Runner
    from onnxfix.runtime.pool import Pool
    from onnxfix.runtime.runner import Verb
    from onnxfix.targets.problems import Runtime

UNVERSIONED = Release(0, 0)


class Choice(NamedTuple):
    """What a target's name asks of a provider."""

    releases: tuple[Release, ...]
    versions: tuple[str, ...] = ()  # the exact ones to try a model in
    max_opset: int | None = None
    notes: tuple[str, ...] = ()


class Refusal(NamedTuple):
    kind: str
    message: str
    error: str = ""


class Traffic(enum.Flag):
    """What involves the host in the middle of a run."""

    NONE = 0
    UPLOAD = enum.auto()
    READ_BACK = enum.auto()
    CONTROL_FLOW = enum.auto()


class Provider(abc.ABC):
    """Only what `has_kernel` grants is legal. The `QUIRKS` of the folder's modules then take some of that back.

    The defaults describe a runtime that reads standard ONNX, in one release, and has nothing to fall back on.
    Listing the targets imports each folder's `__init__`, so that imports onnx only inside its methods.
    """

    name: str  # as a target
    title: str  # in a sentence
    example: str  # of the target, for `onnxfix targets`
    meaning: str
    releases: tuple[Release, ...] = (UNVERSIONED,)
    fallback: "Provider | None" = None  # runs the nodes that this one has no kernel for
    is_in_ort = False  # so that its loader, its optimizer and its inlining of function bodies apply
    plugin: str | None = None  # the Python module that brings it, if ONNX Runtime's own wheel does not
    is_reference = False  # whether its unoptimized outputs are what other runtimes are held to
    is_portable = False  # part of the default target
    forbidden = Traffic.NONE  # any other is only a hint
    expected = Traffic.NONE  # not even that
    spares_sizes = True  # whether ONNX Runtime moves arithmetic on sizes to the CPU by choice
    refusal = ""  # what a session says to forbidden traffic, if that is worse than slow
    copy_advice: str | None = None  # what the report says to a copy that is tolerated
    checker = ""  # the name of the program behind `objection`
    verb: "Verb" = "matched"  # the most that a trial in it can claim

    @property
    def kernels(self) -> str:
        """The provider whose kernels, and so whose quirks, this one has."""
        return self.name

    @abc.abstractmethod
    def has_kernel(self, signature: Signature, release: Release) -> bool:
        """Whether it runs a node that fits its schema."""

    def kernel(self, signature: Signature, release: Release) -> Kernel | None:
        """For a provider with a fallback: the kernel, whose pinned slots decide where copies fall."""
        return None

    def choose(self, version: str | None, onward: bool) -> Choice:
        """Read what follows the `@` of a target, and whether a `+` follows that."""
        if version:
            raise OnnxfixError(f"the target {self.name} takes no version")
        return Choice(self.releases[-1:])

    def schema(self, op: str, opset: int, release: Release) -> Schema | None:
        from onnxfix.graph import schemas

        return schemas.standard_schema(op, opset)

    def unknown(self, signature: Signature, release: Release) -> Refusal:
        """What to say of an operator that has no schema."""
        return Refusal("not-standard", f"{signature.op} is not a standard operator")

    def newest_opset(self, domain: str, release: Release) -> int | None:
        from onnxfix.graph import schemas

        return None if domain else schemas.NEWEST_OPSET

    def newest_ir(self, release: Release) -> int:
        from onnxfix.graph import schemas

        return schemas.NEWEST_IR

    def start(self, pool: "Pool", version: str | None) -> "Runner | None":
        """A runner for this version, or for whichever is installed. None if nothing runs models.

        Raises `Unavailable` with the reason where this machine cannot run it.
        """
        return None

    def objection(self, model: "Path") -> str | None:
        """Why the runtime's own checker rejects the file, if it has one and it does."""
        return None

    def is_in_users_python(self, pool: "Pool") -> bool:
        """Whether `--python` holds this runtime."""
        return False

    def install(self, version: str) -> "Environment":
        """For a provider that is a plugin: that release of ONNX Runtime with it."""
        raise NotImplementedError

    def may_leave(self, node: "ir.Node") -> bool:
        """Whether a node that it has no kernel for does no harm on the fallback."""
        return False

    @property
    def product(self) -> str:
        """What a version number is the version of."""
        return self.title

    def range_ends(self) -> tuple[str, ...]:
        """The exact versions of the newest and the oldest known release."""
        return self.choose(str(self.releases[0]), onward=True).versions[::-1]

    def at(self, version: str) -> "Runtime":
        from onnxfix.targets.problems import Runtime

        return Runtime(self.name, self.nearest(Release.parse(version)))

    def nearest(self, release: Release) -> Release:
        """The known release that stands for any other."""
        return max((known for known in self.releases if known <= release), default=self.releases[0])

"""What ONNX Runtime's execution providers have in common."""

import importlib.metadata
import re
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from typing import TYPE_CHECKING

from onnxfix.errors import OnnxfixError
from onnxfix.runtimes.ort.tables import VERSIONS, newest_schema, table
from onnxfix.runtimes.runtime import Choice, Refusal, Runtime, quirks_in
from onnxfix.runtimes.traits import Trait
from onnxfix.runtimes.versions import Release, Version
from onnxfix.signatures import Schema, Signature

if TYPE_CHECKING:
    import onnx_ir as ir

    from onnxfix.legality.check import Located
    from onnxfix.legality.placement import Layout
    from onnxfix.legality.quirk import Quirk
    from onnxfix.runtimes.pool import Pool

CPU = "cpu"
_DISTRIBUTIONS = ("onnxruntime-gpu", "onnxruntime")
_VERSION = re.compile(r"\d{1,3}\.\d{1,3}(\.\d{1,3})?", re.ASCII)
_CUDA_VERSION = re.compile(r"(cu|cuda|sm)[-_]?\d.*|([5-9]|1[0-4])(\..*)?|1[0-4]\d", re.IGNORECASE)
_EVERY_VERSION = VERSIONS[0], VERSIONS[-1]
_TRAITS = {
    Trait.FORGIVES_THE_FILE: _EVERY_VERSION,
    Trait.CHECKS_CALLS: _EVERY_VERSION,
    Trait.NEEDS_UNIQUE_NODE_NAMES: _EVERY_VERSION,
    Trait.NEEDS_LOOP_DECLARATIONS: _EVERY_VERSION,
    Trait.CONFUSES_SHADOWED_NAMES: _EVERY_VERSION,
    Trait.TRUSTS_DECLARED_SHAPES: _EVERY_VERSION,
    Trait.OVERRIDES_INITIALIZERS: _EVERY_VERSION,
    Trait.IMPORTS_OWN_DOMAINS: _EVERY_VERSION,
    Trait.MERGES_CASTS: _EVERY_VERSION,
    Trait.DROPS_WRAPPING_CASTS: (VERSIONS[0], Version(1, 16)),
    Trait.READS_PREPACKED_WEIGHTS: (Version(1, 21), VERSIONS[-1]),
    Trait.FOLLOWS_LINKED_DATA: (VERSIONS[0], Version(1, 23)),
}


@cache
def installed_version() -> str | None:
    for distribution in _DISTRIBUTIONS:
        try:
            return importlib.metadata.version(distribution)
        except importlib.metadata.PackageNotFoundError:
            continue
    return None


class OrtProvider(Runtime):
    versions = VERSIONS
    error_label = "ORT says"
    spares_sizes = True  # whether ONNX Runtime moves arithmetic on sizes to the CPU by choice

    @property
    def product(self) -> str:
        return "ORT"

    def has_kernel(self, signature: Signature, version: Version) -> bool:
        return table(version).has_kernel(self.kernels, signature)

    def quirks(self) -> "Iterable[Quirk]":
        return [*quirks_in(f"{__package__}.quirks"), *super().quirks()]

    def traits(self, version: Version) -> Collection[Trait]:
        return [trait for trait, (first, last) in _TRAITS.items() if first <= version <= last]

    def schema(self, op: str, opset: int, version: Version) -> Schema | None:
        return None if op == "Constant" else table(version).schema(op, opset)

    def own_schema(self, op: str, opset: int) -> Schema | None:
        return newest_schema(op, opset)

    def newest_opset(self, domain: str, version: Version) -> int | None:
        return table(version).newest_opsets.get(domain)

    def newest_ir(self, version: Version) -> int:
        return table(version).newest_ir

    def installed_version(self) -> str | None:
        return installed_version()

    def is_in_users_python(self, pool: "Pool") -> bool:
        from onnxfix.runtimes.ort import installations

        return installations.users(pool) is not None

    def folds(self, signature: Signature, version: Version) -> bool:
        """Constant folding needs a CPU kernel for exactly these types."""
        return table(version).has_kernel(CPU, signature)

    def inlines(self, op: str, opset: int, version: Version) -> bool:
        from onnxfix.runtimes.ort import function_bodies

        return function_bodies.is_inlined(op, opset, version)

    def host_inputs(self, signature: Signature, version: Version) -> Sequence[int]:
        kernel = self.fallback and table(version).kernel(self.kernels, signature)
        return kernel.pinned_inputs if kernel else ()

    def layouts(self, model: "ir.Model", releases: frozenset[Release], found: "Iterable[Located]") -> "list[Layout]":
        from onnxfix.runtimes.ort import layouts

        return layouts.layouts(model, releases, found, spares_sizes=self.spares_sizes) if self.fallback else []

    def unknown_operator(self, signature: Signature, version: Version) -> Refusal | None:
        op, opset = signature.op, signature.opset
        if op == "Constant":  # it becomes an initializer before any check
            return None
        error = f"No Op registered for {op} with domain_version of {opset}"
        if signature.domain:
            error = f"{op.replace('::', ':')}(-1) is not a registered function/op"
        message = f"{op} does not exist at opset {opset}" if table(version).knows(op) else f"{op} is not registered"
        return Refusal("unknown-operator", message, error)

    def no_kernel(self, subject: str, op_type: str, since: int) -> tuple[str, str]:
        return f"{subject} has no kernel", f"Could not find an implementation for {op_type}({since})"

    def fallback_notice(self, signature: Signature) -> str:
        return f"{self.title} kernel not found in registries for Op type: {signature.op_type}"

    def opset_error(self, opset: int) -> str:
        return f"Opset {opset} is under development and support for this is limited"

    def choose(self, asked: str | None, onward: bool) -> Choice:
        if asked:
            self._require_release(asked)
        return super().choose(asked, onward)

    def exact(self, version: Version) -> str:
        return table(version).version if version in VERSIONS else f"{version}.0"

    def _require_release(self, asked: str) -> None:
        """Reject a number that is not an ONNX Runtime version, which would be taken for a future release."""
        if _VERSION.fullmatch(asked) and (int(asked.split(".")[0]) <= 1 or asked == installed_version()):
            return
        mistake = f"{asked} is not a release of ONNX Runtime"
        if self.kernels == "cuda" and _CUDA_VERSION.fullmatch(asked):
            mistake = f"{asked} is a version of CUDA or of a GPU, not of ONNX Runtime"
        raise OnnxfixError(
            f"{mistake}. The target {self.name} takes a release such as {self.versions[0]}: "
            "the one that `onnxruntime.__version__` shows where the model will run"
        )

"""What ONNX Runtime's providers share: its releases, loader and optimizer, and the quirks of common kernel code."""

import importlib.metadata
import re
from typing import TYPE_CHECKING

from onnxfix.errors import OnnxfixError
from onnxfix.tables import RELEASES, Kernel, Release, Schema, Signature, table
from onnxfix.targets.provider import Choice, Provider, Refusal

if TYPE_CHECKING:
    from onnxfix.runtime.pool import Pool

_DISTRIBUTIONS = ("onnxruntime-gpu", "onnxruntime")
_VERSION = re.compile(r"\d{1,3}\.\d{1,3}(\.\d{1,3})?", re.ASCII)
_CUDA_VERSION = re.compile(r"(cu|cuda|sm)[-_]?\d.*|([5-9]|1[0-4])(\..*)?|1[0-4]\d", re.IGNORECASE)


def installed_version() -> str | None:
    for distribution in _DISTRIBUTIONS:
        try:
            return importlib.metadata.version(distribution)
        except importlib.metadata.PackageNotFoundError:
            continue
    return None


class OrtProvider(Provider):
    releases = RELEASES
    is_in_ort = True

    def has_kernel(self, signature: Signature, release: Release) -> bool:
        return table(release).has_kernel(self.kernels, signature)

    def kernel(self, signature: Signature, release: Release) -> Kernel | None:
        return table(release).kernel(self.kernels, signature)

    def choose(self, version: str | None, onward: bool) -> Choice:
        oldest, newest = self.releases[0], self.releases[-1]
        if version:
            self._require_release(version)
        version = version or self.default_version()
        if (release := Release.parse(version)) < oldest:
            raise OnnxfixError(f"target {self.name}: ONNX Runtime {version} is older than {oldest}, the oldest known")
        known = self.nearest(release)
        notes = () if known == release else (f"ONNX Runtime {version} is newer than the tables; judged as {known}.",)
        exact = version if version.count(".") == 2 else table(known).version if known == release else f"{version}.0"
        later = tuple(other for other in self.releases if other > known) if onward else ()
        return Choice((known, *later), (exact, table(newest).version) if later else (exact,), notes=notes)

    @property
    def product(self) -> str:
        return "ORT"

    def is_in_users_python(self, pool: "Pool") -> bool:
        from onnxfix.targets.ort import installations

        return installations.users(pool) is not None

    def _require_release(self, version: str) -> None:
        """Any other number would pass for a release that is newer than the tables."""
        if _VERSION.fullmatch(version) and (int(version.split(".")[0]) <= 1 or version == installed_version()):
            return
        mistake = f"{version} is not a release of ONNX Runtime"
        if self.kernels == "cuda" and _CUDA_VERSION.fullmatch(version):
            mistake = f"{version} is a version of CUDA or of a GPU, not of ONNX Runtime"
        raise OnnxfixError(
            f"{mistake}. The target {self.name} takes a release such as {self.releases[0]}: "
            "the one that `onnxruntime.__version__` shows where the model will run"
        )

    def default_version(self) -> str:
        return installed_version() or str(self.releases[-1])

    def schema(self, op: str, opset: int, release: Release) -> Schema | None:
        return table(release).schema(op, opset)

    def unknown(self, signature: Signature, release: Release) -> Refusal:
        op, opset = signature.op, signature.opset
        error = f"No Op registered for {op} with domain_version of {opset}"
        if signature.domain:
            error = f"{op.replace('::', ':')}(-1) is not a registered function/op"
        message = f"{op} does not exist at opset {opset}" if table(release).knows(op) else f"{op} is not registered"
        return Refusal("unknown-operator", message, error)

    def newest_opset(self, domain: str, release: Release) -> int | None:
        return table(release).newest_opsets.get(domain)

    def newest_ir(self, release: Release) -> int:
        return table(release).newest_ir

"""Which releases and devices a model is tried in."""

from collections.abc import Iterator
from typing import NamedTuple

from onnxfix.errors import OnnxfixError
from onnxfix.runtime import HOST, Unavailable
from onnxfix.runtime.machines import Lab
from onnxfix.runtime.rigs import Rig
from onnxfix.targets import PROVIDERS, Provider, Release, Runtime, Target

HOST_PROVIDER = PROVIDERS[HOST.name]


class Venue(NamedTuple):
    provider: Provider
    rig: Rig

    @property
    def runtime(self) -> Runtime:
        return Runtime(self.provider.name, self.provider.nearest(Release.parse(self.rig.version)))


class Absence(NamedTuple):
    provider: Provider
    version: str | None
    reason: str


def proofs(target: Target, lab: Lab) -> list[tuple[Provider, str]]:
    """The versions that the user has asked for, by a flag or by naming them."""
    is_all = lab.options.prove is True or lab.options.python
    wanted = [proof for proof in target.proofs if is_all or (lab.options.prove is not False and proof in target.named)]
    return [(PROVIDERS[name], version) for name, version in wanted]


def venues(target: Target, lab: Lab) -> Iterator[Venue | Absence]:
    """Each proof's release on the CPU, which stands in where a device cannot compute; then the devices."""
    wanted = proofs(target, lab)
    for provider, version in wanted:
        if provider.is_portable or (provider.fallback and provider.fallback.is_portable):
            try:
                yield Venue(HOST_PROVIDER, Rig(lab.release(version)))
            except Unavailable as obstacle:
                yield Absence(HOST_PROVIDER, version, str(obstacle))
    for provider in PROVIDERS.values():
        if provider in target.providers or provider.name == lab.options.device:
            for version_or_any in [*(version for other, version in wanted if other is provider), None]:
                try:
                    if rig := provider.rig(lab, version_or_any):
                        yield Venue(provider, rig)
                except Unavailable as obstacle:
                    yield Absence(provider, version_or_any, str(obstacle))


def require(lab: Lab, target: Target | None = None) -> None:
    """Raise if `--python` or `--device cuda` cannot be had."""
    if target is None or not any(provider.is_in_users_python(lab) for provider in target.providers):
        lab.require_users()
    if not lab.options.needs_gpu or (target is None and lab.options.prove is True):
        return
    provider, obstacles = PROVIDERS[lab.options.device], []
    versions = [version for _, version in proofs(target, lab)] if target else []
    for version in [None, *versions]:
        try:
            if (rig := provider.rig(lab, version)) and rig.computes:
                return
        except Unavailable as obstacle:
            obstacles.append(obstacle)
    raise OnnxfixError(f"--device {provider.name}: {obstacles[0]}. Use a GPU with onnxruntime-gpu, or --device auto")

"""Finds the runtimes: onnxfix's own, and those that packages add under the entry point `onnxfix.runtimes`."""

import importlib.metadata
from collections.abc import Iterator, Mapping
from functools import cache, cached_property

from onnxfix.errors import OnnxfixError
from onnxfix.runtimes.runtime import Runtime
from onnxfix.runtimes.traits import Trait
from onnxfix.runtimes.versions import Release

GROUP = "onnxfix.runtimes"
_BUILT_IN: tuple[str, ...] = ("ort.cpu", "ort.cuda", "ort.cuda_graph", "standard", "tensorrt", "ort.webgpu")
_BUILT_IN += ("ort.qnn", "opencv", "openvino", "ort.any_provider", "custom.runner", "custom.command", "custom.profile")


class _Registry(Mapping[str, Runtime]):
    """The runtimes by name. They are loaded on first use, since a runtime's own module imports onnxfix."""

    @cached_property
    def _by_name(self) -> dict[str, Runtime]:
        found = [importlib.import_module(f"{GROUP}.{module}").RUNTIME for module in _BUILT_IN]
        by_name = {runtime.name: runtime for runtime in found}
        for entry in importlib.metadata.entry_points(group=GROUP):
            runtime = _load(entry)
            if by_name.setdefault(runtime.name, runtime) is not runtime:
                raise OnnxfixError(
                    f"{entry.value} adds the runtime {runtime.name}, and there is one of that name already"
                )
        return by_name

    def __getitem__(self, name: str) -> Runtime:
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)


RUNTIMES: Mapping[str, Runtime] = _Registry()


@cache
def all_releases() -> frozenset[Release]:
    return frozenset(release for runtime in RUNTIMES.values() for release in runtime.releases())


@cache
def releases_with(trait: Trait) -> frozenset[Release]:
    return frozenset(
        release for release in all_releases() if trait in RUNTIMES[release.runtime].traits(release.version)
    )


def releases_without(trait: Trait) -> frozenset[Release]:
    return all_releases() - releases_with(trait)


def reference_runtime() -> Runtime:
    return next(runtime for runtime in RUNTIMES.values() if runtime.is_reference)


def _load(entry: importlib.metadata.EntryPoint) -> Runtime:
    try:
        runtime = entry.load()
    except Exception as error:  # whatever the package's code raises
        raise OnnxfixError(f"cannot load the runtime {entry.name} from {entry.value}: {error!r}") from error
    if not isinstance(runtime, Runtime):
        raise OnnxfixError(f"the entry point {entry.name} names {entry.value}, which is not an instance of Runtime")
    return runtime

"""The child process that holds TensorRT. It runs as a script, where only NumPy and TensorRT may exist."""

import contextlib
import functools
import importlib
import re
import runpy
from pathlib import Path
from typing import Any

Feed = dict[str, Any]

# The modules to import, of which the last has the API.
PRODUCTS = {
    ("tensorrt_rtx_libs", "tensorrt_rtx_bindings"): "TensorRT for RTX",
    ("tensorrt_rtx",): "TensorRT for RTX",
    ("tensorrt",): "TensorRT",
}
_PLACES = re.compile(r" In \S+ at \S+:\d+|\[\w+\.(cpp|h):[^]]*\] ")
errors: list[str] = []


@functools.cache
def _installed() -> tuple[Any, str]:
    for modules, product in PRODUCTS.items():
        with contextlib.suppress(ModuleNotFoundError):
            return list(map(importlib.import_module, modules))[-1], product
    raise RuntimeError("it has neither tensorrt_rtx nor tensorrt")


@functools.cache
def _builder() -> tuple[Any, Any]:
    trt, _ = _installed()

    class Logger(trt.ILogger):  # type: ignore[misc, name-defined]
        def log(self, severity: Any, message: str) -> None:
            if severity in (trt.ILogger.ERROR, trt.ILogger.INTERNAL_ERROR):
                errors.append(message)

    logger = Logger()
    try:
        return trt.Builder(logger), logger
    except TypeError as error:  # how the bindings report a null pointer
        raise RuntimeError(f"its builder does not start: {' '.join(errors) or error}") from error


def describe() -> dict[str, str]:
    trt, product = _installed()
    if not hasattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED"):
        raise RuntimeError(f"{product} {trt.__version__} has no strongly typed networks")
    _builder()
    return {"product": product, "version": trt.__version__}


def _parsed(model: str) -> tuple[Any, Any]:
    """The network, and the parser that owns its weights."""
    (trt, _), (builder, logger) = _installed(), _builder()
    errors.clear()
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if parser.parse_from_file(model):
        return network, parser
    if not parser.num_errors:
        raise RuntimeError(" ".join(errors) or "the parser gave no reason")
    first = parser.get_error(0)
    node = f"{first.node_operator()} with the name '{first.node_name()}': " if first.node_operator() else ""
    refusals = [line for line in errors if "Error Code" in line]  # errors from adding a layer to the network
    raise RuntimeError(node + (_plain(refusals[0]) if refusals and "Error Code" in first.desc() else first.desc()))


def _plain(error: str) -> str:
    """The error without its locations in TensorRT's source."""
    return _PLACES.sub("", error)


def parse(model: str) -> None:
    _parsed(model)


def build(model: str, least: Feed, most: Feed) -> list[list[int]]:
    """Build an engine for inputs from `least` to `most`. Returns the outputs' shapes, with -1 for a dynamic size."""
    (builder, _), (network, _parser) = _builder(), _parsed(model)
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    config.builder_optimization_level = 0  # no engine is kept, so none has to be fast
    for given in map(network.get_input, range(network.num_inputs)):
        if given.name not in most:  # no feed could be made
            if -1 in given.shape:
                profile.set_shape(given.name, *[[abs(size) for size in given.shape]] * 3)
            continue
        ends = least[given.name], most[given.name], most[given.name]
        if given.is_shape_tensor and ends[0].dtype.kind in "iu" and ends[0].size:
            profile.set_shape_input(given.name, *[ends[-1].ravel().tolist()] * 3)
        elif -1 in given.shape:
            profile.set_shape(given.name, *(array.shape for array in ends))
    config.add_optimization_profile(profile)
    if builder.build_serialized_network(network, config) is None:
        raise RuntimeError(_plain(errors[0]) if errors else "the builder gave no reason")
    return [list(network.get_output(index).shape) for index in range(network.num_outputs)]


if __name__ == "__main__":
    channel = runpy.run_path(str(Path(__file__).parents[1] / "channel.py"))
    channel["serve"](describe, parse, build)

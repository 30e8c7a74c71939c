"""Reads a release's table out of its real onnxruntime-gpu wheel, on the null device.

usage: python -m onnxfix.runtimes.ort.tables.generate [VERSION]...    (default: every release that has a table)
"""

import itertools
import json
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import onnx

from onnxfix.runtimes import RunFailure
from onnxfix.runtimes.ort.process import OrtProcess
from onnxfix.runtimes.ort.tables import DATA, VERSIONS, table
from onnxfix.runtimes.ort.wheels import install_release, on_null_device
from onnxfix.signatures import short_type

_PROVIDERS = {"CPUExecutionProvider": "cpu", "CUDAExecutionProvider": "cuda"}
_MARKS = {"Single": "", "Optional": "?", "Variadic": "*"}
_BEYOND_ANY_OPSET = 200
_OPEN_ENDED = 2**31 - 1


class TypeSets(dict[str, int]):
    """Numbers each distinct set of types, so that the table stores it only once."""

    def index(self, types: list[str]) -> int:
        return self.setdefault(" ".join(sorted(set(map(short_type, types)))), len(self))


def tabulate(kernels: list[dict[str, Any]], type_sets: TypeSets) -> dict[str, list[Any]]:
    by_op = defaultdict(list)
    for kernel in sorted(kernels, key=lambda k: (k["domain"], k["op"], k["versions"], str(k["types"]))):
        first, last = kernel["versions"]
        types = {name: type_sets.index(allowed) for name, allowed in sorted(kernel["types"].items())}
        pinned = kernel["pinned"] * any(kernel["pinned"])
        by_op[_name(kernel)].append([first, None if last == _OPEN_ENDED else last, types, *pinned])
    return by_op


def read_table(process: OrtProcess) -> dict[str, Any]:
    registry = process.registry()
    type_sets = TypeSets()

    def parameters(formals: list[tuple[str, str, str]]) -> str:
        return " ".join(f"{name}:{kind}{_MARKS[option]}".replace(" ", "") for name, kind, option in formals)

    schemas = defaultdict(list)
    for schema in sorted(registry["schemas"], key=lambda s: (s["domain"], s["op"], s["since"])):
        attributes = parameters(sorted(schema["attributes"]))
        types = {name: type_sets.index(allowed) for name, allowed in sorted(schema["types"].items())}
        definition = [parameters(schema["inputs"]), parameters(schema["outputs"]), attributes, types]
        schemas[_name(schema)].append([schema["since"], *([] if schema["deprecated"] else definition)])

    listed = registry["kernels"]
    kernels = {
        name: tabulate([kernel for kernel in listed if kernel["provider"] == provider], type_sets)
        for provider, name in _PROVIDERS.items()
    }
    return {
        "version": process.version,
        **_newest_ir_and_opsets(process),
        "types": list(type_sets),
        "schemas": schemas,
        **kernels,
    }


def _name(entry: dict[str, Any]) -> str:
    return "::".join(filter(None, [entry["domain"], entry["op"]]))


def _newest_ir_and_opsets(process: OrtProcess) -> dict[str, Any]:
    """The newest IR version and opsets that load, found by trying: no API tells."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "probe.onnx"

        def loads(ir_version: int, domain: str, opset: int) -> bool:
            graph = onnx.parser.parse_graph("probe (float[1] x) => (float[1] x) {}")
            imports = [onnx.helper.make_opsetid(*entry) for entry in {"": 13, domain: opset}.items()]
            onnx.save(onnx.helper.make_model(graph, ir_version=ir_version, opset_imports=imports), path)
            try:
                process.place(path, "cpu")
            except RunFailure:
                return False
            return True

        opsets = {}
        for domain in ("", "ai.onnx.ml", "ai.onnx.training", "ai.onnx.preview", "ai.onnx.preview.training"):
            if not loads(8, domain, _BEYOND_ANY_OPSET):
                opsets[domain] = next(n for n in itertools.count(1 if domain else 13) if not loads(8, domain, n + 1))
        return {"ir": next(n for n in itertools.count(8) if not loads(n + 1, "", 13)), "opsets": opsets}


def render(content: dict[str, Any]) -> str:
    """JSON with one operator per line, so that tables diff well."""

    def compact(item: object) -> str:
        return json.dumps(item, separators=(",", ":"))

    def section(item: Any) -> str:
        if isinstance(item, dict):
            return "{\n" + ",\n".join(f"{compact(key)}:{compact(value)}" for key, value in item.items()) + "\n}"
        return "[\n" + ",\n".join(map(compact, item)) + "\n]" if isinstance(item, list) else compact(item)

    return "{\n" + ",\n".join(f"{compact(key)}:{section(item)}" for key, item in content.items()) + "\n}\n"


def main(versions: list[str]) -> None:
    for version in versions or [table(release).version for release in VERSIONS]:
        with OrtProcess(on_null_device(install_release(version, print))) as process:
            path = DATA / f"{version.rsplit('.', 1)[0]}.json"
            path.write_text(render(read_table(process)))
            print("Wrote", path)


if __name__ == "__main__":
    main(sys.argv[1:])

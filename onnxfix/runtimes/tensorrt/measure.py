"""Measures TensorRT's table by building one-node models, since it has no registry of kernels to read."""

import argparse
import itertools
import json
import re
import sys
import tempfile
import warnings
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from onnxfix import schemas
from onnxfix.runtimes import RunFailure
from onnxfix.runtimes.tensorrt import installation, samples, table
from onnxfix.runtimes.tensorrt.samples import Sample

_OLDEST_OPSET = 7  # its parser promises nothing for older ones
_MOST_SAMPLES = 40
_WITH_TYPED_SETTINGS = ("DequantizeLinear", "OneHot", "QuantizeLinear", "Range", "Slice")
_ONLY_NOT_FED = re.compile(r"is a shape tensor|isInFlight")  # a float may set a size if it is computed from shapes


class Survey:
    def __init__(self, builder: installation.EngineBuilder, folder: Path) -> None:
        self._builder, self._path = builder, folder / "sample.onnx"
        self._built: set[str] = set()

    def refusal(self, sample: Sample, constants: Collection[str] = (), *, build: bool = True) -> str | None:
        """TensorRT's error for the sample, if any. Each opset is parsed, but equal graphs are built only once."""
        try:
            model, feed = sample.model(constants)
            self._path.write_bytes(model.SerializeToString())
            self._builder.parse(self._path)
            if build and (key := str(model.graph)) not in self._built:
                self._builder.build(self._path, feed, feed)
                self._built.add(key)
        except (ValueError, RunFailure) as failure:
            return str(failure)
        return None

    def interface(self, identity: Sample) -> list[str]:
        (key,) = identity.constraints
        names = sorted(name for name in identity.schema.constraints[key] - table.READ_AS.keys() if "(" not in name)
        return [name for name in names if not self.refusal(identity.typed({key: name}))]

    def operator(self, candidates: Sequence[Sample], types: Collection[str]) -> Iterator[tuple[int, dict[str, Any]]]:
        """For each version that builds at all: the types in which it does, and the inputs that must be weights."""
        op = candidates[0].op
        for opset in sorted({max(version, _OLDEST_OPSET) for version in schemas.versions(op)}):
            schema = schemas.standard_schema(op, opset)
            forms = (candidate.at(opset) for candidate in candidates[:_MOST_SAMPLES] if schema)
            if sample := next((form for form in forms if not self.refusal(form, _parameters(form))), None):
                weights = sorted(self._weights(sample))
                fixed = {*weights, *_settings(sample)}
                rows = [row for row in _bindings(sample, types) if not self.refusal(sample.typed(row), fixed)]
                listed = [" ".join(row.values()) for row in rows]
                entry = {"constraints": " ".join(sample.constraints), "types": listed, "weights": weights}
                yield sample.schema.since, entry

    def _weights(self, sample: Sample) -> Iterator[str]:
        for name in (constants := _parameters(sample)):
            refusal = self.refusal(sample, constants - {name}, build=False)
            if refusal and not _ONLY_NOT_FED.search(refusal):
                yield name


def _parameters(sample: Sample) -> set[str]:
    """The inputs that most models store."""
    return {name for name, _ in sample.inputs} - {name for name, _ in sample.inputs[: sample.op != "Range"]}


def _settings(sample: Sample) -> set[str]:
    """The inputs that stay weights while types are varied, since feeding a size can fail for other reasons."""
    of_one_type = {formal.name for formal in sample.schema.inputs if len(sample.schema.allowed(formal)) == 1}
    return {name for name in _parameters(sample) if name in of_one_type or sample.op in _WITH_TYPED_SETTINGS}


def _bindings(sample: Sample, types: Collection[str]) -> Iterator[dict[str, str]]:
    choices = [sorted(sample.schema.constraints[key].intersection(types)) for key in sample.constraints]
    return (dict(zip(sample.constraints, names, strict=True)) for names in itertools.product(*choices))


def measure(builder: installation.EngineBuilder, only: Collection[str] = ()) -> dict[str, Any]:
    known = samples.by_operator()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        survey = Survey(builder, Path(folder))
        types = survey.interface(known["Identity"][0].at(schemas.NEWEST_OPSET))
        operators = {}
        for op in sorted(only or known):
            print(op, file=sys.stderr, flush=True)
            versions: dict[str, dict[str, Any]] = {}
            for since, entry in survey.operator(known[op], types):
                versions.setdefault(str(entry), {"versions": [], **entry})["versions"].append(since)
            operators[op] = list(versions.values())
    return {"version": builder.version, "interface": types, "operators": operators}


def _as_text(content: dict[str, Any]) -> str:
    """JSON with one operator per line, so that a new release makes a readable diff."""
    lines = [f"{json.dumps(op)}: {json.dumps(found)}" for op, found in sorted(content["operators"].items()) if found]
    return json.dumps(content | {"operators": {}}).replace("{}", "{\n" + ",\n".join(lines) + "\n}") + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("version", help="a release of TensorRT for RTX, such as 1.7.1.116")
    parser.add_argument("operators", nargs="*", help="measure only these again")
    given = parser.parse_args()
    with installation.EngineBuilder(installation.install(given.version, print), timeout=60) as builder:
        content = measure(builder, given.operators)
    if given.operators:
        content["operators"] = json.loads(table.FILE.read_bytes())["operators"] | content["operators"]
    table.FILE.write_text(_as_text(content))


if __name__ == "__main__":
    main()

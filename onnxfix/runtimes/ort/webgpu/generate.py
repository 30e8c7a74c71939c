"""Reads the kernels out of the real plugin. That takes a 64-bit Linux, and an adapter, for which software will do.

usage: python -m onnxfix.runtimes.ort.webgpu.generate ORT_VERSION PLUGIN_VERSION
"""

import sys
from typing import Any

from onnxfix.runtimes.ort.process import OrtProcess
from onnxfix.runtimes.ort.tables import DATA
from onnxfix.runtimes.ort.tables.generate import TypeSets, render, tabulate
from onnxfix.runtimes.ort.webgpu import RUNTIME, adapters
from onnxfix.runtimes.versions import Version


def read_table(process: OrtProcess) -> dict[str, Any]:
    type_sets = TypeSets()
    kernels = tabulate(process.call("plugin_kernels", plugin=adapters.PLUGIN), type_sets)
    version = process.call("describe_plugin", plugin=adapters.PLUGIN)["version"]
    return {"version": version, "types": list(type_sets), RUNTIME.name: kernels}


def main(version: str, plugin: str) -> None:
    with OrtProcess(adapters.install(version, print, plugin)) as process:
        path = DATA / RUNTIME.name / f"{Version.parse(version)}.json"
        path.write_text(render(read_table(process)))
        print("Wrote", path)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])

"""Repairs generated graphs, one target a graph, and judges each result in that real release with its optimizer on.

usage: python -m benchmarks.generated [--first SEED] [--count N] [--show] [TARGET]...

The numbers come from the release's CPU provider. A CUDA session is created and dry-run on the null device, so nothing
is computed on CUDA. The target webgpu@1.32.0 computes on WebGPU, and needs an adapter.
Each flaw is cut down to the nodes that it needs, and listed with its seeds.
"""

import argparse
import collections
import contextlib
import functools
import logging
import re
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import onnx

from benchmarks.generated import generate
from benchmarks.generated.judge import DISPUTED, FLAWS, Judge
from onnxfix.runtimes.ort.process import OrtProcess
from onnxfix.runtimes.ort.webgpu import adapters
from onnxfix.runtimes.ort.wheels import install_release, on_null_device

TARGETS = ["cpu@1.17.1", "cuda@1.17.1", "cuda@1.23.2", "cpu@1.32.0", "cuda@1.32.0"]
NEWEST = "1.32.0"


@contextlib.contextmanager
def judges(targets):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        start = functools.cache(lambda environment: stack.enter_context(OrtProcess(environment)))
        newest = start(environment_of(f"cpu@{NEWEST}"))
        yield [Judge(target, start(environment_of(target)), newest, folder) for target in targets]


def environment_of(target):
    provider, version = target.split("@")
    if provider == adapters.WEBGPU.name:
        return adapters.install(version, print)
    return on_null_device(install_release(version, print))


def cause(judge, case, verdict):
    ops = " ".join(node.op_type for node in case.nodes)
    emptiness = " on an empty tensor" * any(not array.size for array in (*case.feed.values(), *case.expected))
    if emptiness and case.dynamic and judge.verdict(replace(case, dynamic=frozenset())).kind not in FLAWS:
        emptiness += ", only while its sizes are dynamic"
    return f"{verdict.kind}: {ops}{emptiness}: {re.sub(r'-?[0-9]+', 'N', verdict.detail)[:140]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("targets", nargs="*", default=TARGETS)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=3000)
    parser.add_argument("--show", action="store_true", help="print the smallest graph of each flaw")
    given = parser.parse_args()
    logging.getLogger("onnxfix").addHandler(logging.NullHandler())  # or `debug` would show its trace
    tally, causes = collections.Counter(), collections.defaultdict(list)
    with judges(given.targets) as panel:
        for seed in range(given.first, given.first + given.count):
            judge, case = panel[seed % len(panel)], generate(seed)
            verdict = judge.verdict(case)
            tally[verdict.kind] += 1
            if verdict.kind in FLAWS:
                case, verdict = judge.smallest(case, verdict)
                causes[cause(judge, case, verdict)].append(f"{seed} ({judge.targets[0]})")
                if given.show:
                    print(seed, judge.targets[0], *verdict, onnx.printer.to_text(case.model), case.feed, sep="\n")
    for name, seeds in sorted(causes.items()):
        print(f"{name}\n    {', '.join(seeds)}")
    print(", ".join(f"{tally[kind]} {kind}" for kind in ("unchanged", "repaired", "refused", *FLAWS)))
    return any(tally[kind] for kind in FLAWS if kind != DISPUTED)


if __name__ == "__main__":
    sys.exit(main())

"""Repairs ONNX's node tests for a runtime that has only the core operators, and checks the results' numbers.

usage: python -m benchmarks.core_operators [--only PATTERN] [--every N] [--verbose] [--without [OPERATOR]...]

The runtime is the installed ONNX Runtime's CPU provider, as if it had been seen to refuse every other operator. The
tests' parameters are stored as weights, as in a real model. With --without, the runtime has every operator but one, and
each is tried on its own tests: those named, or else the whole core.
"""

import argparse
import collections
import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import onnx
import onnxruntime as ort

from benchmarks.conformance import cases, same, with_stored_parameters
from onnxfix.driver.job import Job
from onnxfix.files.writing import in_memory
from onnxfix.graph import all_nodes, op_name
from onnxfix.legality import Problem, Target
from onnxfix.options import RepairOptions
from onnxfix.passes.operators.core import CORE_OPERATORS


@dataclass(frozen=True)
class Refusing:
    """An observed fault that holds for every form of some operators."""

    lacks: Callable[[str], bool]
    problem = Problem("quirk", "the runtime refuses the operator", is_observed=True)

    def holds(self, node, opset):
        return self.lacks(op_name(node))


def repaired_without(model, lacks, **settings):
    """The model as repaired, and the reasons for what remains."""
    options = RepairOptions(target=f"cpu@{ort.__version__}", **settings)
    job = Job.run(model, options, replace(Target.parse(options.target), observed=(Refusing(lacks),)))
    left = [f"{one.problem.message}: {one.reason}" for one in job.log.remaining if one.problem.effect]
    if job.repaired and not left:
        assert not any(lacks(op_name(node)) for node in all_nodes(job.repaired.graph))
    return in_memory(job.repaired) if job.repaired else model, left


def judge(model, feed, expected, lacks):
    """The verdict, its details, and the number of nodes."""
    result, left = repaired_without(model, lacks, allow_lossy=True)
    if left:
        return "refused", left[0], 0
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        outputs = ort.InferenceSession(result.SerializeToString(), options).run(None, feed)
    except Exception as error:
        return "wrong", str(error)[-200:], 0
    is_right = len(outputs) == len(expected) and all(map(same, outputs, expected))
    return "right" if is_right else "wrong", "", len(result.graph.node)


def operators_of(model):
    return sorted({f"{node.domain}::{node.op_type}".lstrip(":") for node in model.graph.node} - {"Constant"})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="a regular expression")
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--verbose", action="store_true")
    parser.add_argument("--without", nargs="*")
    given = parser.parse_args()
    tally = collections.defaultdict(collections.Counter)
    for name, original, feed, expected in [case for case in cases() if re.search(given.only, case[0])][:: given.every]:
        model = with_stored_parameters(onnx.ModelProto.FromString(original.SerializeToString()), feed)
        own = operators_of(model)
        if given.without is None:
            lacks = lambda op: op not in CORE_OPERATORS  # noqa: E731
        else:
            lacks = set(own).intersection(given.without or CORE_OPERATORS).__contains__
        if lacking := " ".join(filter(lacks, own)):
            start = time.process_time()
            verdict, details, size = judge(model, feed, expected, lacks)
            tally[lacking][verdict] += 1
            took = time.process_time() - start
            if verdict == "wrong" or given.verbose:
                print(f"{name}: {verdict}, {details or f'{size} nodes'}, {took:.1f} s", flush=True)
    for op, counts in sorted(tally.items()):
        if counts["right"] < counts.total():
            print(f"{op}: {counts['right']} of {counts.total()}")
    total, whole = sum(tally.values(), collections.Counter()), sum(c["right"] == c.total() for c in tally.values())
    print(
        f"{total['right']} of {total.total()} tests are right ({total['right'] / max(1, total.total()):.1%}), "
        f"{total['wrong']} wrong; {whole} of {len(tally)} operators are fully covered"
    )
    return total["wrong"] > 0


if __name__ == "__main__":
    sys.exit(main())

"""Takes the ranks that inference cannot find from runs of the original, where a rewrite needs them."""

import contextlib
import re
import tempfile
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from onnxfix.driver.job import Job
from onnxfix.errors import DamagedFunction
from onnxfix.graph import Builder, Editor, is_used, rank
from onnxfix.graph.extraction import extract
from onnxfix.runtimes import RunFailure, Runner
from onnxfix.runtimes.pool import Pool
from onnxfix.verification.inputs import extremes, given
from onnxfix.verification.inputs.generator import ROUNDS, Generator, NoInputs
from onnxfix.verification.lineup import Lineup
from onnxfix.verification.model_under_test import ModelUnderTest
from onnxfix.verification.reference.outputs import Sampler

_NEEDS_A_RANK = re.compile(r"the rank of its .* is unknown")


def with_ranks_from_a_run(job: Job, pool: Pool) -> Job:
    """The same repair with those ranks, if that leaves fewer problems."""
    if not any(_NEEDS_A_RANK.search(one.reason or "") for one in job.log.remaining):
        return job
    pool.options.progress("Running the original to find the ranks of its tensors")
    ranks: dict[str, int] = {}
    with tempfile.TemporaryDirectory(prefix="onnxfix-") as scratch:
        for runner in Lineup(job.target, pool).installed_references[:1]:
            with contextlib.suppress(RunFailure, NoInputs, DamagedFunction):
                ranks = _steady_ranks(job, ModelUnderTest(job.original, Path(scratch)), runner.unoptimized(), pool)
    again = Job.run(job.source, job.options, replace(job.target, ranks=tuple(ranks.items()))) if ranks else job
    return min(job, again, key=lambda one: sum(bool(left.problem.effect) for left in one.log.remaining))


def _steady_ranks(job: Job, original: ModelUnderTest, runner: Runner, pool: Pool) -> dict[str, int]:
    """The unknown ranks that are the same in every run, also with sizes of 1 and with each switch set both ways."""
    options = pool.options
    generator = Generator(original, options.shapes, options.seed, job.options.freeze_shapes)
    own = given.samples(options.inputs, original.model.graph, job.narrowing)
    feeds = [generator.feed(ROUNDS[0][0], sample.feed) for sample in own]
    with contextlib.suppress(*((RunFailure, NoInputs) if feeds else ())):
        samples = Sampler(original, runner, generator).first_accepted()
        feeds += [sample.feed for sample in samples]
        feeds += map(generator.feed, extremes.rank_changing(samples[0].recipe or ROUNDS[0][0]))

    model = original.fresh_model()
    results = (value for node in model.graph for value in node.outputs)
    unknown = [v for v in results if v.name and isinstance(v.type, ir.TensorType) and rank(v) is None and is_used(v)]
    if not unknown:
        return {}
    editor = Editor(model)
    shapes = list(map((op := Builder(editor.opset)).Shape, unknown))
    for shape in shapes:
        shape.name = editor.fresh_name("shape")
    model.graph.extend(op.take())
    extract(model, shapes)
    with original.temporary(model) as path:
        runs = [run for run in runner.run(path, feeds) if isinstance(run, list)]
    seen = ({len(run[position]) for run in runs} for position in range(len(unknown)))
    return {value.name or "": ranks.pop() for value, ranks in zip(unknown, seen, strict=True) if len(ranks) == 1}

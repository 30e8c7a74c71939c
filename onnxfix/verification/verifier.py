"""One verification from start to end: find a reference, try each release, and give a verdict."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

import onnx

from onnxfix import files
from onnxfix.errors import DamagedFunction, OnnxfixError
from onnxfix.findings import Occurrence, Premise
from onnxfix.graph import is_used, type_name
from onnxfix.graph.editor import FIRST_IR_WITH_PLAIN_INITIALIZERS
from onnxfix.options import PathLike, VerifyOptions
from onnxfix.runtime import RunFailure, Unavailable
from onnxfix.targets import RELEASES, STANDARD, Effect, Problem, Runtime, Target, table
from onnxfix.verification import changes, datasets, inputs, reference
from onnxfix.verification.judge import Judge, Judgement
from onnxfix.verification.machines import Machine, Machines
from onnxfix.verification.reference import Reference
from onnxfix.verification.subject import Subject
from onnxfix.verification.trials import NULL_DEVICE, Trials
from onnxfix.verification.verdict import Claim, Divergence, Verdict, Verification

_NO_RUNTIME = "ONNX Runtime is not installed. Install onnxfix with its [cpu] or [gpu] extra, or pass --prove"
_WRONG_UNOPTIMIZED = ("quirk", "names", "stale-shape")  # kinds of problem that can reach the reference
_STAND_INS = "Pass --reference MODEL, or --inputs with the expected outputs"


@dataclass(frozen=True)
class Pair:
    """What to verify."""

    original: files.Source
    result: files.Source
    target: Target
    diagnose: Callable[[files.Source, Runtime], list[Occurrence]]
    authors: Mapping[str, str] = field(default_factory=dict)
    premises: Sequence[Premise] = ()
    listed: Sequence[Occurrence] = ()  # the result's problems that the report holds already
    fixed: Sequence[Occurrence] = ()
    data_root: PathLike | None = None


def verify(pair: Pair, options: VerifyOptions, machines: Machines) -> tuple[Verification, list[Occurrence]]:
    """The verdict, and the problems that real releases showed beyond those in the tables."""
    with tempfile.TemporaryDirectory(prefix="onnxfix-") as scratch:
        try:
            verifier = _Verifier(pair, options, machines, Path(scratch))
            verification, surprises = verifier.run()
            return verification, surprises + verifier.checker_objections()
        except DamagedFunction as damage:
            return Verification("unverified", f"unverified: {damage}"), []


class _Verifier:
    def __init__(self, pair: Pair, options: VerifyOptions, machines: Machines, scratch: Path) -> None:
        self.pair, self.options, self.machines = pair, options, machines
        self.original = Subject(pair.original, scratch)
        self.result = self.original if pair.result is pair.original else Subject(pair.result, scratch)
        self.standard = (
            self.original
            if options.reference is None
            else Subject(files.read(options.reference, pair.data_root), scratch)
        )
        self.foreseen = cache(self._foreseen)

    def run(self) -> tuple[Verification, list[Occurrence]]:
        if broken := self._interface_change():
            return Verification("failed", f"the interface differs: {broken}"), []
        at_hand, proofs = self.machines.at_hand(self.options), self._proofs()
        if at_hand is None and proofs:
            at_hand = self.machines.release(table(RELEASES[-1]).version, self.options)
        if at_hand is None:
            if self.options.device == "cuda":
                raise OnnxfixError(f"--device cuda: {_NO_RUNTIME}")
            return Verification("unverified", f"unverified: {_NO_RUNTIME}"), []
        on_cuda = [machine for provider, machine in proofs if provider == "cuda"]
        if self.options.device == "cuda" and not any(isinstance(m.gpu, str) for m in (at_hand, *on_cuda)):
            raise OnnxfixError(f"--device cuda: {at_hand.gpu}. Use a GPU with onnxruntime-gpu, or --device auto")

        self.options.progress("Running the original")
        on_cpu = list(dict.fromkeys(machine for _, machine in proofs))
        found = self._reference([at_hand, *reversed(on_cpu)])
        judge = Judge(found, self.result, self.options) if isinstance(found, Reference) else None
        trials = Trials(self.original, self.result, judge, self.pair.target, self.foreseen)
        for machine in dict.fromkeys([at_hand, *on_cpu]):
            self.options.progress(f"Running the result in ORT {machine.version}")
            if trials.mismatch is None:
                trials.on_cpu(machine)
        if trials.mismatch is None:
            self._try_cuda(trials, at_hand, on_cuda)
        return self._conclusion(trials, found), trials.surprises

    def checker_objections(self) -> list[Occurrence]:
        if STANDARD not in self.pair.target.runtimes:
            return []
        try:
            # The checker refuses data files that are links, which says nothing about the model.
            is_linked = any(data.is_linked for data in self.result.source.data_files.values())
            onnx.checker.check_model(self.result.copy if is_linked else self.result.file, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            if self.foreseen(STANDARD) < Effect.FAILS:
                message, said = "onnx.checker rejects the model", " ".join(str(error).split())
                problem = Problem("invalid-node", message, Effect.FAILS, frozenset([STANDARD]), said)
                return [Occurrence(problem, "", reason="onnxfix did not foresee this")]
        return []

    def _proofs(self) -> list[tuple[str, Machine]]:
        wanted = self.pair.target.proofs
        if self.options.python:
            machine = self.machines.at_hand(self.options)
            return [(provider, machine) for provider in dict(wanted) if machine]
        return [(p, self.machines.release(version, self.options)) for p, version in wanted if self.options.prove]

    def _try_cuda(self, trials: Trials, at_hand: Machine, proofs: list[Machine]) -> None:
        wanted = self.options.device == "cuda" or any(r.provider == "cuda" for r in self.pair.target.runtimes)
        for machine in dict.fromkeys([*proofs, at_hand]) if wanted else ():
            gpu = RunFailure("--device cpu") if self.options.device == "cpu" else machine.gpu
            if isinstance(gpu, str):
                self.options.progress(f"Running on the {gpu} in ORT {machine.version}")
                trials.on_gpu(machine, gpu)
            elif machine in proofs:
                self.options.progress(f"Placing the nodes on the null device in ORT {machine.version}")
                try:
                    trials.place(self.machines.null_device(machine, self.options), NULL_DEVICE)
                except Unavailable as obstacle:
                    text = f"not placed on CUDA (ORT {machine.version}): {obstacle}"
                    trials.claims.append(Claim("placed-cuda", machine.version, None, text))
        if not any(claim.kind == "matched-cuda" for claim in trials.claims):
            if not wanted or self.options.device == "cpu":
                why = "--device cpu" if wanted else "it is not a target"
            else:
                gpu = (proofs[-1] if proofs else at_hand).gpu
                why = "nothing could be compared there" if isinstance(gpu, str) else str(gpu)
            trials.claims.append(Claim("matched-cuda", at_hand.version, None, f"not run on CUDA: {why}"))

    def _interface_change(self) -> str | None:
        before, after = self.original.model.graph, self.result.model.graph
        if [value.name for value in before.outputs] != [value.name for value in after.outputs]:
            return f"the outputs were {[v.name for v in before.outputs]}, and are {[v.name for v in after.outputs]}"
        if len(self.standard.model.graph.outputs) != len(after.outputs):
            raise OnnxfixError("the --reference model has another number of outputs")
        kept = {value.name for value in after.inputs}
        may_be_phantoms = self.original.model.ir_version < FIRST_IR_WITH_PLAIN_INITIALIZERS
        for value in before.inputs:
            if not (value.name in kept or value.is_initializer() or (may_be_phantoms and not is_used(value))):
                return f"the input {value.name} is gone"
        types = {value.name: type_name(value) for value in before.inputs}
        for value in after.inputs:
            if not value.is_initializer() and types.get(value.name, "absent") not in (None, type_name(value)):
                return f"the input {value.name} was {types.get(value.name, 'absent')}, and is {type_name(value)}"
        return None

    def _reference(self, machines: list[Machine]) -> Reference | str:
        """The reference, or why there is none."""
        graph = self.standard.model.graph
        generator = inputs.Generator(self.standard.model, self.options.shapes, self.options.seed)
        samples = datasets.samples(self.options.inputs, graph) if self.options.inputs is not None else []
        branches = changes.changed_branches(self.result.model.graph, graph) if self._has_branches else set()
        reasons = []
        try:
            feeds = [generator.feed(inputs.ROUNDS[0][0], sample.feed) for sample in samples]
            for machine in dict.fromkeys(machines):
                try:
                    if spoiled := self._spoiled(machine):
                        reasons.append(spoiled)
                    elif not feeds:
                        return reference.on_generated_inputs(self.standard, machine.runner, generator, branches)
                    else:
                        found = reference.on_given_inputs(self.standard, machine.runner, feeds)
                        found.untaken = reference.untaken_branches(found, branches)
                        return found
                except RunFailure as failure:
                    reasons.append(f"the original does not run on the CPU in ORT {machine.version} ({failure})")
        except inputs.NoInputs as obstacle:
            return f"{obstacle}. Pass --inputs"
        if samples and all(sample.expected for sample in samples):
            return Reference(feeds, [sample.expected or [] for sample in samples])
        return f"{reasons[0]}. {_STAND_INS}"

    @cached_property
    def _has_branches(self) -> bool:
        return self.standard is self.original and any(node.op_type == "If" for node in self.result.model.graph)

    def _spoiled(self, machine: Machine) -> str | None:
        unmet = (p for p in self.pair.premises if self.standard is self.original and not machine.meets(p))
        return next((f"the original is no reference: {premise.text}" for premise in unmet), None)

    def _foreseen(self, runtime: Runtime) -> Effect:
        """The worst that is no news on a runtime: what the report lists, or what does not concern the target."""
        target, known = self.pair.target, [occurrence.problem for occurrence in self.pair.listed]
        if runtime not in target.runtimes:
            found = self.pair.diagnose(self.result.source, runtime)
            known += [occurrence.problem for occurrence in found if not target.minds(occurrence.problem)]
        return max((problem.effect for problem in known if runtime in problem.runtimes), default=Effect.HINT)

    def _miscomputed(self, mismatch: Judgement, found: Reference | str) -> str | None:
        """Why a difference was to be expected: the repair works around a fault of the reference's own release."""
        if isinstance(found, str) or found.subject is not self.original or found.runner is None:
            return None
        runtime = Machine(found.runner).runtime("cpu")
        author = mismatch.culprit and self.pair.authors.get(mismatch.culprit.tensor)
        for problem, _, fix, _ in self.pair.fixed if mismatch.ran else ():
            is_wrong = problem.effect == Effect.WRONG and runtime in problem.runtimes
            if is_wrong and problem.kind in _WRONG_UNOPTIMIZED and fix and (not author or author in fix.passes):
                return (
                    f"the original is no reference, since ORT {found.runner.version} gets it wrong ({problem.message})"
                )
        return None

    def _conclusion(self, trials: Trials, found: Reference | str) -> Verification:
        verdict: Verdict = "passed"
        texts = [claim.text for claim in trials.claims]
        if trials.mismatch and (flaw := self._miscomputed(trials.mismatch, found)):
            return Verification("unverified", f"unverified: {flaw}. {_STAND_INS}", notes=tuple(trials.notes))
        if trials.mismatch:
            verdict = "failed"
        elif isinstance(found, str):
            verdict, texts = "unverified", [f"unverified: {found}", *texts]
        elif trials.is_undecided:
            verdict, texts = "inconclusive", ["inconclusive, so judge the outputs yourself", *texts]
        elif not any(claim.holds and claim.kind != "placed-cuda" for claim in trials.claims):
            verdict, texts = "unverified", ["unverified", *texts]
        elif doubt := self._doubt(found):
            verdict, texts = "inconclusive", [f"inconclusive: {doubt}. Pass real --inputs", *texts]
        if isinstance(found, Reference) and found.subject is not self.original:
            stand_in = "the --reference model" if found.subject else "the expected outputs"
            trials.notes.append(f"Compared with {stand_in}, not with the original.")
        divergence = self._divergence(trials)
        return Verification(
            verdict,
            "; ".join(dict.fromkeys(texts)),
            tuple(trials.claims),
            divergence,
            *trials.cuda,
            tuple(trials.notes),
        )

    def _doubt(self, found: Reference) -> str | None:
        """Why a match would also have been a match for a wrong model."""
        graph = self.result.model.graph
        mute = [v for i, v in enumerate(graph.outputs) if not found.tells_something(i)]
        if 0 < len(mute) < len(graph.outputs) and found.subject:  # such an output matters only if a change feeds it
            affected = set(changes.downstream(graph, changes.changed_nodes(graph, found.subject.model.graph)))
            mute = [value for value in mute if value in affected]
        if mute:
            return f"the output {mute[0].name} is constant, empty or NaN on these inputs"
        if found.untaken:
            condition, value = min(found.untaken)
            return f"no input made {condition} {str(value).lower()}, so a rewritten branch never ran"
        return None

    def _divergence(self, trials: Trials) -> Divergence | None:
        if not (trials.mismatch and trials.mismatch.culprit and trials.judge and trials.judge.pieces):
            return None
        culprit, folder = trials.mismatch.culprit, self.options.save_repro
        if folder:
            folder = trials.judge.pieces.save_repro(culprit, Path(folder))
        author = self.pair.authors.get(culprit.tensor)
        return Divergence(culprit.tensor, author, culprit.detail, str(folder) if folder else None)

"""The step of `--accelerate`: search, add the cheap variant, gate the cascade, and step back if it falls short."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from deploykit.common.bundle.measurements import Acceleration, Estimate
from deploykit.common.core.limits import Limits
from deploykit.compiler.accelerate.exploring import Exploration
from deploykit.compiler.accelerate.rewrites import Candidate
from deploykit.compiler.accelerate.search import LEAST_SPEEDUP, Choice, Search
from deploykit.compiler.accelerate.teacher import Teacher
from deploykit.compiler.accelerate.trials import Trials, arithmetic_of
from deploykit.compiler.export.cheap_variant import on_the_engine, with_cheap_variant, with_thresholds
from deploykit.compiler.export.checking import timing_device
from deploykit.compiler.export.draft import Draft
from deploykit.compiler.training.devices import torch_device
from deploykit.errors import GateError, ModelError, UnavailableError, first_line
from deploykit.runtime.bench.cascade_timing import speedup_over_last_variant
from deploykit.runtime.checks import gate
from deploykit.runtime.checks.evaluation import decide_all
from deploykit.runtime.checks.pairings import open_reference, open_rivals, open_tested
from deploykit.runtime.engines.fastest import filled, network_rate
from deploykit.runtime.engines.parity import failure
from deploykit.runtime.engines.registry import open_runtime
from deploykit.runtime.inference.cascade import Cascade
from deploykit.spelling import flag

log = logging.getLogger(__name__)

_INPUTS_FOR_EACH_OUTPUT = 10  # with fewer, the user's own model learns nothing new
_MOST_JUDGED = 2000
_MOST_FINALISTS = 3
_STEP_BACK = 0.04  # after the gate has rejected a choice, the next hands on at least this much more
_WORTH_A_STUDENT = 2.5e9  # operations for an input; ResNet-18 at 128 takes half of that


class _NoGainError(Exception):
    """Why the bundle gets no cheap variant, as a clause."""


def accelerate(plain: Draft) -> tuple[Draft, Exploration | None]:
    """Adds a cheap variant, if one is asked for and holds. Either way the manifest says what was found."""
    if plain.has_failed or not plain.plan.recipe.accelerate:
        return plain, None
    found = None
    try:
        step = _Accelerating(plain)
        found = step.explore()
        draft = step.first_that_holds(found)
        log.info("Accelerated by %s: %s.", draft.manifest.variants[0].description, draft.manifest.acceleration)
    except _NoGainError as reason:
        log.warning("The bundle gets no fast variant, since %s.", reason)
        draft = plain.with_manifest(acceleration=Acceleration(reason_for_none=str(reason)))
    for file in plain.folder.iterdir():
        if file.name not in draft.manifest.files:
            file.unlink()
    if found and step.learns and not plain.inputs.student:
        _suggest_a_student(draft)
    return draft, found


def _suggest_a_student(draft: Draft) -> None:
    assert draft.manifest.acceleration is not None
    left = max(arithmetic_of(Candidate.of(draft.model)).values()) / (draft.manifest.acceleration.speedup or 1)
    if left > _WORTH_A_STUDENT and not draft.model.spec.frames:
        students = (flag("student", name) for name in ("hf:facebook/dinov2-small", "resnet18.a1_in1k"))
        log.info("A small pretrained network may be much faster still; try %s or %s.", *students)


@dataclass
class _Accelerating:
    """Making one divides the inputs: candidates learn from `data`, are chosen on `judged`, and gated on the rest."""

    plain: Draft

    def __post_init__(self) -> None:
        plain, meaning = self.plain, self.plain.model.task.meaning
        self.deadline = time.monotonic() + 60 * plain.plan.recipe.search_minutes
        self.rejected = 0
        if plain.inputs.spare is None or plain.measured is None:
            raise _NoGainError(
                f"{flag('accelerate', True)} has no inputs to search on; "
                f"give {flag('data')} with several hundred that are not in {flag('val')}"
            )
        self.data, measured = plain.inputs.spare, plain.measured
        self.tested = open_tested(plain.bundle, plain.device)
        if self.tested.engine.precision == "float32":
            raise _NoGainError("the full model answers in float32, which always runs alone")
        has_enough = len(self.data) >= _INPUTS_FOR_EACH_OUTPUT * meaning.width
        self.learns = plain.inputs.student is not None or (has_enough and not meaning.locates)

        self.gated = list(range(len(measured.data)))
        if self.learns or (self.data.labels is None and measured.data.labels is not None):
            order = np.random.default_rng(plain.plan.recipe.seed).permutation(len(measured.data)).tolist()
            count = min(len(order) // 2, _MOST_JUDGED)
            self.gated, part = sorted(order[count:]), measured.subset(order[:count])
            self.judged, reference = part.data, part.reference.decisions
            self.unseen, self.examples = count, self.data
        else:
            first = self.data.subset(range(min(len(self.data), _MOST_JUDGED)))
            seconds = (self.deadline - time.monotonic()) / 3
            reference = decide_all(open_reference(plain.bundle, self.tested), first, seconds=seconds).decisions
            self.judged, self.unseen = first.subset(range(len(reference))), len(reference) // 2
            self.examples = self.data.subset(range(self.unseen, len(self.data)))
        self.search = Search(plain.model.task, reference, self.judged.labels, plain.plan.gate.kept)
        if not any(each is not None for each in reference) or not self.search.can_show_keep():
            raise _NoGainError(
                f"{len(self.judged)} inputs are too few to judge whether anything keeps {self.search.keep:.1%}; give "
                f"several hundred in each of {flag('data')} and {flag('val')}, or lower {flag('keep')}"
            )

    def explore(self) -> Exploration:
        plain, recipe = self.plain, self.plain.plan.recipe
        labels = "with" if self.judged.labels is not None else "without"
        log.info(
            "Searching for %g minutes at most, on %d inputs %s labels.", recipe.search_minutes, len(self.judged), labels
        )
        if recipe.target == "gpu":
            log.warning("The search ranks its candidates by their time on this CPU, and a GPU may rank them otherwise.")
        engine = open_runtime(plain.bundle, device="cpu")
        rate = network_rate(engine, filled(plain.probes[0].pixels, engine.batch_size), seconds=0.5)
        teacher = Teacher(plain.model, engine, self.data)
        trials = Trials(teacher, self.judged, 1 / rate, 60 * recipe.search_minutes / 4)
        found = Exploration(trials, self.search, self.deadline)
        found.screen(plain.inputs.student or Candidate.of(plain.model), self.learns)
        if self.learns:
            from deploykit.compiler.accelerate.distilling import trained  # no other export needs the training code

            found.train(partial(trained, teacher=teacher, seed=recipe.seed, device=torch_device(recipe.device)))
        return found

    def first_that_holds(self, found: Exploration) -> Draft:
        untried = "".join(f". {sentence.removesuffix('.')}" for sentence in found.skipped[:1])
        reason = _NoGainError(f"nothing that was tried is faster and keeps {self.search.keep:.1%}{untried}")
        for trial in found.finalists()[:_MOST_FINALISTS]:
            log.info("Building the fast variant: %s.", trial.candidate)
            try:
                draft, found.chosen = self._with_variant(found.trials.guarded(trial.candidate, self.examples))
            except _NoGainError as error:
                log.info("It is left out, since %s.", reason := error)
            except (ModelError, GateError, UnavailableError) as error:
                reason = _NoGainError(f"the fast variant cannot be exported ({first_line(error)})")
                log.info("It is left out, since %s.", reason)
            else:
                overhead = found.chosen.trial.time - trial.time
                for each in found.tried:  # for the report, which plots the guesses beside the measurement
                    each.time = max(each.time + overhead, each.time / 2)
                return draft
        raise reason

    def _with_variant(self, candidate: Candidate) -> tuple[Draft, Choice]:
        """Builds a candidate. Its thresholds and its time come from the real engine, and the gate has the last word."""
        in_int8 = self.tested.engine.precision == "int8"
        draft = with_cheap_variant(self.plain, candidate, in_int8)
        if draft.failed_stage:
            raise _NoGainError(f"the fast variant fails a check ({failure(draft.failed_stage)})")
        if in_int8 and draft.plan.recipe.target == "cpu":  # another machine is not to choose the full model alone
            with_fast = tuple(label for label in draft.manifest.precisions_for("cpu") if label.startswith("int8"))
            draft = draft.with_manifest(precisions=draft.manifest.precisions | {"cpu": with_fast})
        cascade = open_tested(draft.bundle, draft.device)
        if len(cascade.variants) == 1:
            raise _NoGainError("no runtime here can measure the fast variant")

        trial, max_novelty = on_the_engine(candidate, cascade, self.judged, self.unseen)
        trial.time = 1 / self._speedup(draft)
        choices = self.search.safe(self.search.choices(trial))
        if not choices:
            raise _NoGainError(
                f"the fast variant alone ran {1 / trial.time:.2f} times as fast, which leaves too little time for "
                "the inputs that it must hand on"
            )
        draft, choice = self._gated(with_thresholds(draft, max_novelty=max_novelty), choices)
        speedup, accuracy = self._speedup(draft), draft.manifest.accuracy
        if speedup < LEAST_SPEEDUP:
            raise _NoGainError(f"the best cascade ran only {speedup:.2f} times as fast from file to answer")
        assert accuracy is not None
        handed_on = (accuracy.handed_on or 0) / accuracy.count
        record = Acceleration(speedup=speedup, handed_on=handed_on, searched=len(self.judged), rejected=self.rejected)
        searched = (self.judged, self.data) if self.learns or max_novelty else (self.judged,)
        draft = replace(draft, inputs=replace(draft.inputs, searched=searched))
        return draft.with_manifest(acceleration=record), choice

    def _gated(self, draft: Draft, choices: Sequence[Choice]) -> tuple[Draft, Choice]:
        """Gates ever more cautious choices on the inputs that the search never saw, in each precision that has both."""
        plain, metric = self.plain.measured, self.plain.inputs.metric
        assert plain is not None
        of_plain, unseen = gate.gates_on(plain, self.gated, draft.manifest.gate, metric), plain.subset(self.gated)
        least = 0.0
        for choice in choices:
            if choice.handed_on < least:
                continue
            draft = with_thresholds(draft, least_confidence=choice.min_confidence)
            tested = open_tested(draft.bundle, draft.device)
            cascades = [tested, *(each for each in open_rivals(draft.bundle, tested) if len(each.variants) > 1)]
            measured = []
            for cascade in cascades:
                measured.append(gate.measure_again(cascade, unseen, metric))
                if short := shortfall(
                    measured[-1].accuracy.gates, of_plain, self.search.keep, draft.plan.recipe.strict
                ):
                    break
            else:
                return draft.with_measured(measured[0]), choice
            log.info("With about %.0f%% handed on, the cascade %s. That is not enough.", 100 * choice.handed_on, short)
            least, self.rejected = choice.handed_on + _STEP_BACK, self.rejected + 1
        raise _NoGainError(f"on inputs that the search never saw, even its safest cascade only {short}")

    def _speedup(self, draft: Draft) -> float:
        cascade = Cascade.open(draft.bundle, "auto", "auto", timing_device(draft), "auto", Limits())
        assert self.plain.measured is not None
        return speedup_over_last_variant(cascade, self.plain.measured.data.subset(self.gated))


def shortfall(cascade: Sequence[Estimate], plain: Sequence[Estimate], keep: float, strict: bool) -> Estimate | None:
    """Finds a measure that rules a cascade out. With the full model to fall back on, one that is merely short does."""
    values_of_plain = {(each.measure, each.against): each.value for each in plain}
    for ours in cascade:
        of_plain = values_of_plain.get((ours.measure, ours.against), 1)
        least = min(ours.wanted, of_plain)
        if ours.kind == "bound":  # int8's own noise differs by more, so only what the cascade adds counts
            least = of_plain - (1 - keep)
        elif ours.kind == "expected":  # it is a rougher count of the same differences
            least = 0
        elif ours.kind == "agreement":  # that limit says nothing of `keep`
            least = max(least, of_plain - (1 - keep))
        if ours.value < least or ours.verdict == "fail" or (strict and ours.verdict != "pass"):
            return ours
    return None

"""Screens candidates in PyTorch. One pass also gives a trial for each place where a candidate could be cut short."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor, nn

from deploykit.common.core.inputs import InputSpec, Pixels
from deploykit.common.datasets.dataset import Dataset
from deploykit.common.host.cpu import cores
from deploykit.common.host.progress import meter, track
from deploykit.common.tasks.evaluation import answer_each
from deploykit.compiler.accelerate.blocks import pooled, survey, watching
from deploykit.compiler.accelerate.heads import Novelty, fit_head
from deploykit.compiler.accelerate.rewrites import Candidate, cut, guarded
from deploykit.compiler.accelerate.search import Trial
from deploykit.compiler.accelerate.teacher import Teacher, View
from deploykit.compiler.graphs.capture import example_input
from deploykit.compiler.objectives.base import GraphOutputs, Tensors, as_arrays, concatenated_tensors
from deploykit.compiler.training.devices import computes_in_bfloat16

_CUTS = (0.4, 0.55, 0.7, 0.85, 1.0)  # the blocks that are nearest to these fractions of the arithmetic are tried
_PIXELS_IN_A_BATCH = 8 * 224 * 224
_TIMED_INPUTS = 8
_MOST_INPUTS_FOR_A_HEAD = 2000
_EXAMPLES = 512  # of the inputs that are not novel
_STRANGERS = 16  # of each kind
_OWN = None  # stands for a candidate's own outputs, among the names of its blocks


class _Runner:
    """Runs a candidate, and times it up to each of some blocks."""

    def __init__(self, candidate: Candidate, blocks: Sequence[str] = ()) -> None:
        self.model, self._blocks = candidate.model, blocks
        self.batch_size = min(32, max(1, _PIXELS_IN_A_BATCH // math.prod(self.model.spec.pixel_shape[:-1])))
        self.seconds: dict[str | None, float] = defaultdict(lambda: math.inf)
        """For one row, in the fastest batch."""

    @torch.no_grad()
    def run(self, rows: Sequence[Pixels] | Pixels) -> tuple[GraphOutputs, Tensors]:
        """Returns the outputs, and each block's features."""
        model, features = self.model, {}

        def took(name: str | None) -> None:
            self.seconds[name] = min(self.seconds[name], (time.perf_counter() - start) / len(rows))

        def note(name: str, output: Tensor) -> None:
            features[name] = pooled(output)[: len(rows)]  # a model that fails on one input is given a pair
            took(name)

        # Boxes need more digits than bfloat16 has.
        in_bfloat16 = computes_in_bfloat16(torch.device("cpu")) and not model.task.meaning.locates
        with watching(model.network.model, self._blocks, note), torch.autocast("cpu", enabled=in_bfloat16):
            start = time.perf_counter()
            outputs = model.network(model.reader.graph_input(np.stack(list(rows))))
        took(_OWN)
        return outputs, features


class Trials:
    """Judges candidates on `judged`. Their times only rank them: each is PyTorch's, scaled as the full model's is.

    Args:
        teacher: The full model, with the inputs to learn from.
        judged: Inputs that neither it nor any candidate has learned from.
        engine_seconds: What its engine takes for a row, with all the cores.
        seconds_to_fit: How long the teacher may take to answer the inputs that heads are fitted on.
    """

    def __init__(self, teacher: Teacher, judged: Dataset, engine_seconds: float, seconds_to_fit: float) -> None:
        self._teacher, self._judged = teacher, judged
        self.full_size = teacher.model.spec
        full = _Runner(Candidate.of(teacher.model).in_fastest_format())
        batch = next(full.model.reader.whole_inputs(judged, full.batch_size))
        for _ in range(2):
            full.run(batch.pixels)
        self._engine_over_torch = engine_seconds / full.seconds[_OWN] * float(np.mean(batch.rows_per_input))
        self._plain_seconds = self._seconds(full)[_OWN]
        affordable = max(100, int(seconds_to_fit / engine_seconds))
        self._fitted_on = list(map(View, range(min(len(teacher.data), _MOST_INPUTS_FOR_A_HEAD, affordable))))

    def of(self, candidate: Candidate, with_cuts: bool) -> list[Trial]:
        """Tries a candidate as it is, unless that is the full model or a new student, and perhaps with each cut."""
        blocks = _blocks_to_cut(arithmetic_of(candidate)) if with_cuts else []
        runner, model = _Runner(candidate, blocks), candidate.model
        task, objective, heads = model.task, model.objective, self._heads(runner) if blocks else {}
        trials: dict[str | None, Trial] = {block: Trial(cut(candidate, block, heads[block])) for block in blocks}
        if candidate.is_trained or not (candidate.is_student or model.spec == self.full_size):
            trials[_OWN] = Trial(candidate)
        with meter(f"Trying {candidate}", len(self._judged)) as advance, torch.no_grad():
            for batch in model.reader.whole_inputs(self._judged, runner.batch_size):
                own, features = runner.run(batch.pixels)
                for block, trial in trials.items():
                    outputs = own if block is _OWN else objective.from_linear(heads[block](features[block]))
                    answers = answer_each(
                        task, as_arrays(objective.named(outputs)), batch.rows_per_input, batch.framings
                    )
                    for position, answer in zip(batch.positions, answers, strict=True):
                        trial.record(position, answer)
                advance(len(batch.positions))
        seconds = self._seconds(runner)
        for block, trial in trials.items():
            trial.time = seconds[block] / self._plain_seconds
        return list(trials.values())

    def guarded(self, candidate: Candidate, data: Dataset) -> Candidate:
        """Lets a candidate tell how unlike `data` an input is, by the features that its head reads or its last ones."""
        model = candidate.model
        if model.task.meaning.locates:
            return candidate
        block = candidate.network.block if candidate.has_new_head else list(arithmetic_of(candidate))[-1]
        runner = _Runner(candidate, [block])

        def features(rows: Iterator[Pixels]) -> Tensor:
            batches = iter(lambda: list(islice(rows, runner.batch_size)), [])
            return torch.cat([runner.run(batch)[1][block] for batch in batches])

        examples = features(islice(model.reader.rows(data), _EXAMPLES))
        return guarded(candidate, block, Novelty(examples, features(_strangers(model.spec))))

    def _heads(self, runner: _Runner) -> dict[str, nn.Linear]:
        """Fits a head to each of the runner's blocks."""
        lessons = self._teacher.lessons(runner.model.reader, self._fitted_on, runner.batch_size)
        batches = track(lessons, "Fitting heads", math.ceil(len(self._fitted_on) / runner.batch_size))
        features, wanted = zip(*((runner.run(rows)[1], answers) for rows, answers in batches), strict=True)
        return {
            block: fit_head(each.nan_to_num(), torch.cat(wanted))
            for block, each in concatenated_tensors(features).items()
        }

    def _seconds(self, runner: _Runner) -> dict[str | None, float]:
        """Guesses the time from file to answer, up to each of the runner's blocks."""
        sources, reading = list(islice(self._judged, _TIMED_INPUTS)), []
        for source in sources:
            start = time.perf_counter()
            runner.model.reader.read(source)
            reading.append(time.perf_counter() - start)
        to_read = float(np.median(reading)) / cores()
        return {block: to_read + seconds * self._engine_over_torch for block, seconds in runner.seconds.items()}


def arithmetic_of(candidate: Candidate) -> dict[str, int]:
    """Returns its blocks in order, with the operations for one row up to the end of each."""
    model = candidate.model
    return survey(model.network.model, model.network, example_input(model.spec))


def _strangers(spec: InputSpec) -> Iterator[Pixels]:
    """Yields what a broken camera gives: flat images of any brightness, and noise of any strength."""
    random = np.random.default_rng(0)
    for level in np.linspace(0, 255, _STRANGERS):
        yield np.full(spec.pixel_shape, level, np.uint8)
        yield random.normal(random.uniform(64, 192), 4 + level / 3, spec.pixel_shape).clip(0, 255).astype(np.uint8)


def _blocks_to_cut(arithmetic: dict[str, int]) -> list[str]:
    latest_first = list(reversed(arithmetic))  # of a layer and its activation, the activation is then taken
    whole = arithmetic[latest_first[0]]
    return list(dict.fromkeys(min(latest_first, key=lambda name: abs(arithmetic[name] - cut * whole)) for cut in _CUTS))

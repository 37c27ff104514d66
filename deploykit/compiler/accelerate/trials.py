"""Runs a candidate on the search's inputs. One pass also gives a trial for each place where it could be cut short."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, islice

import numpy as np
import torch
from torch import Tensor

from deploykit.common.core.outputs import rows_of
from deploykit.common.datasets.dataset import Dataset
from deploykit.common.host.progress import meter
from deploykit.common.tasks.evaluation import decide_each
from deploykit.compiler.accelerate.blocks import NetworkBlock, Survey, survey
from deploykit.compiler.accelerate.candidates import Candidate, rewritten
from deploykit.compiler.accelerate.heads import Cut, fit_head, pooled_features
from deploykit.compiler.accelerate.search import Trial
from deploykit.compiler.meaning.prepared import PreparedModel
from deploykit.compiler.objectives.base import Tensors, as_arrays, concatenated_tensors
from deploykit.errors import ModelError

INPUTS_FOR_EACH_OUTPUT = 10
"""With fewer, no head is refitted."""
CUTS = (0.4, 0.55, 0.7, 0.8, 0.9, 1.0)
"""Cuts are tried after the blocks that are nearest to these fractions of the arithmetic."""

# An int8 network's time falls more slowly than its arithmetic. This part stays, as measured on ResNets at five sizes.
_FIXED_TIME = 0.12
_TIMED_INPUTS = 16


@dataclass(frozen=True)
class Pass:
    """What a network gave for the inputs that could be read before the time was up."""

    positions: list[int]
    rows_per_input: list[int]
    outputs: Tensors
    features: dict[str, Tensor]
    """By block, with one row for each input."""


class Trials:
    """Making one runs the reference on as many of the inputs as `seconds` allow. The candidates then get the same.

    Args:
        model: The user's float model.
        data: The inputs, in a random order.
        network_seconds: What the full int8 network takes for one image or clip, on one core.
        seconds: The time for the reference's pass.
    """

    def __init__(self, model: PreparedModel, data: Dataset, network_seconds: float, seconds: float) -> None:
        self._model = model
        self._full = survey_of(model, data)
        start = time.monotonic()
        self._own_pass = _run(model, data, _blocks_to_cut(self._full), start + seconds, "the float model")
        self.seconds_of_a_full_pass = time.monotonic() - start
        self.data = data.subset(self._own_pass.positions)
        self.can_refit = len(self.data) >= INPUTS_FOR_EACH_OUTPUT * model.task.meaning.width

        rows = self._own_pass.rows_per_input
        self._wanted = _mean_by_input(model.objective.to_linear(self._own_pass.outputs), rows)
        self._network_seconds = network_seconds * float(np.mean(rows))
        self._plain_seconds = reading_seconds(model, self.data) + self._network_seconds
        self.reference = self._trial(Candidate(model.spec, model.preprocessing), self._own_pass.outputs, rows, 1)
        self._trusts_own_head = True

    def allow_for_training_inputs(self) -> bool:
        """Judges from now on as if the model's head had not been trained on these inputs. Returns whether it can.

        A model is right on its training inputs far more often than on new ones, and no honest candidate can match
        that. So the reference becomes the whole network with a new head, which is scored on inputs that are left out,
        as the candidates' heads are. These heads learn only the model's decisions, since its logits would lead them
        straight back to its own head.
        """
        if not self.at_full_size():
            return False
        self._wanted = self._model.objective.to_hard_labels(self._wanted)
        deepest = self.at_full_size()[-1]
        self.reference = replace(self.reference, decisions=deepest.decisions, confidences=deepest.confidences)
        self._trusts_own_head = False
        return True

    def at_full_size(self) -> list[Trial]:
        """Tries the cuts of the model as it is, which need no further pass."""
        reading = self._plain_seconds - self._network_seconds
        return self._cuts(self.reference.candidate, self._own_pass, self._full, reading)

    def of(self, candidate: Candidate) -> list[Trial]:
        """Tries a candidate and its cuts. Raises ModelError if the model does not allow it."""
        model = rewritten(self._model, candidate)
        surveyed = survey_of(model, self.data)
        blocks = _blocks_to_cut(surveyed) if self.can_refit else []
        done = _run(model, self.data, blocks, deadline=np.inf, description=str(candidate))
        if len(done.positions) < len(self.data):
            raise ModelError("some of the inputs could not be read again")
        reading = reading_seconds(model, self.data)
        cuts = self._cuts(candidate, done, surveyed, reading)
        if not self._trusts_own_head:
            return cuts
        whole = self._trial(candidate, done.outputs, done.rows_per_input, self._time(reading, surveyed.operations))
        return [whole, *cuts]

    def least_time(self, share_of_arithmetic: float) -> float:
        """Estimates the time of a candidate with that share, if reading took none."""
        return self._time(0, share_of_arithmetic * self._full.operations)

    def _cuts(self, candidate: Candidate, done: Pass, surveyed: Survey, reading: float) -> list[Trial]:
        objective, trials = self._model.objective, []
        for block in _blocks_to_cut(surveyed) if self.can_refit else []:
            features = done.features[block.name]
            if features.isfinite().all() and self._wanted.isfinite().all():
                head, left_out = fit_head(features, self._wanted)
                outputs = objective.named(objective.from_linear(left_out))
                cut = replace(candidate, cut=Cut(block.name, head))
                trials.append(self._trial(cut, outputs, [1] * len(features), self._time(reading, block.operations)))
        return trials

    def _trial(self, candidate: Candidate, outputs: Tensors, rows_per_input: Sequence[int], took: float) -> Trial:
        task, arrays = self._model.task, as_arrays(outputs)
        decisions = decide_each(task, arrays, rows_per_input)
        confidences = []
        for decision, rows, stop in zip(decisions, rows_per_input, accumulate(rows_per_input), strict=True):
            if decision is None:
                confidences.append(-1.0)
            else:
                confidences.append(task.confidence(task.merge(task.answers(rows_of(arrays, stop - rows, stop)))))
        return Trial(candidate, decisions, np.array(confidences, np.float64), took)

    def _time(self, reading: float, operations: float) -> float:
        share = _FIXED_TIME + (1 - _FIXED_TIME) * operations / max(1, self._full.operations)
        return (reading + share * self._network_seconds) / self._plain_seconds


def survey_of(model: PreparedModel, data: Dataset) -> Survey:
    return survey(model.network, next(model.reader.in_order(data, max(2, model.batch_size))))


def reading_seconds(model: PreparedModel, data: Dataset) -> float:
    """Times the CPU front end for one input, in the better of two turns."""
    sources, turns = list(islice(data, _TIMED_INPUTS)), []
    for _ in range(2):
        start = time.perf_counter()
        for source in sources:
            model.reader.read(source)
        turns.append((time.perf_counter() - start) / len(sources))
    return min(turns)


def _blocks_to_cut(surveyed: Survey) -> list[NetworkBlock]:
    latest_first = surveyed.blocks[::-1]  # of a layer and its activation, the activation is then taken
    if not latest_first:
        return []
    nearest = (min(latest_first, key=lambda block: abs(block.operations - cut * surveyed.operations)) for cut in CUTS)
    return list(dict.fromkeys(nearest))


@torch.no_grad()
def _run(
    model: PreparedModel, data: Dataset, blocks: Sequence[NetworkBlock], deadline: float, description: str
) -> Pass:
    positions: list[int] = []
    rows_per_input: list[int] = []
    outputs, features = [], []
    names = [block.name for block in blocks]
    with meter(f"Trying {description}", len(data)) as advance, pooled_features(model.network.model, names) as pooled:
        for batch in model.reader.whole_inputs(data, model.batch_size):
            outputs.append(model.objective.named(model.network(model.reader.graph_input(batch.pixels))))
            features.append({name: _mean_by_input(pooled[name], batch.rows_per_input) for name in names})
            positions += batch.positions
            rows_per_input += batch.rows_per_input
            advance(len(batch.positions))
            if time.monotonic() > deadline:
                break
    return Pass(positions, rows_per_input, concatenated_tensors(outputs), concatenated_tensors(features))


def _mean_by_input(rows: Tensor, rows_per_input: Sequence[int]) -> Tensor:
    """Averages each input's rows. A model that fails on a batch of one is given a pair, so a row may be spare."""
    own_rows = torch.split(rows[: sum(rows_per_input)], list(rows_per_input))
    return torch.stack([own.mean(dim=0) for own in own_rows])

"""Scores a network on held-out inputs. Each input counts exactly once, however many processes share the work."""

from collections import ChainMap
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from deploykit.common.datasets.dataset import Dataset
from deploykit.common.tasks.base import Decision, format_metric, title_of
from deploykit.common.tasks.evaluation import decide_each, evaluate
from deploykit.compiler.meaning.prepared import PreparedModel
from deploykit.compiler.meaning.reader import WholeInputs
from deploykit.compiler.objectives.base import Tensors, as_arrays
from deploykit.compiler.training.devices import World
from deploykit.compiler.training.loaders import label_tensor
from deploykit.errors import DeploykitError


@dataclass(frozen=True)
class HeldOutScores:
    count: int
    loss: float
    """The distance from the teacher if there is one, and otherwise the supervised loss."""
    metric_name: str
    metric: float | None
    """The task's main metric, in which an unreadable file counts as wrong. None if the labels give none."""

    def __str__(self) -> str:
        loss = f"loss {self.loss:.3g} on {self.count} inputs"
        if self.metric is None:
            return loss
        return f"{title_of(self.metric_name)} {format_metric(self.metric_name, self.metric)}, {loss}"


@dataclass(frozen=True)
class HeldOutEvaluation:
    """Scores the student. Both networks take normalised batches and return named outputs."""

    student: nn.Module
    teacher: nn.Module | None
    model: PreparedModel
    data: Dataset
    world: World
    inputs_per_batch: int
    temperature: float = 1
    _of_teacher: dict[int, Tensors] = field(default_factory=dict, init=False)
    """The teacher's outputs for each batch, by the position of its first input. They are the same every time."""

    @torch.no_grad()
    def run(self) -> HeldOutScores:
        """Scores each input once, since shards are not padded to equal length. A video's frames are averaged."""
        task, world = self.model.task, self.world
        own_positions = range(world.rank, len(self.data), world.size)
        shard = self.data.subset(own_positions)
        labels = shard.labels
        has_metric = self.data.all_labels is not None and not self.model.preprocessing.tiling  # tiles are only sampled
        decisions: dict[int, Decision | None] = {}
        loss_sum, readable = 0.0, 0.0
        self.student.eval()
        for batch in self.model.reader.whole_inputs(shard, self.inputs_per_batch):
            images = torch.from_numpy(self.model.preprocessing.normalise(batch.pixels)).to(world.device)
            outputs = self.student(images)
            losses = self._loss_of_each_row(batch, images, outputs, labels)
            loss_sum += sum(float(rows.mean()) for rows in losses.split(batch.rows_per_input))
            readable += len(batch.positions)
            if has_metric:
                decided = decide_each(task, as_arrays(outputs), batch.rows_per_input, batch.framings)
                decisions.update(zip((own_positions[at] for at in batch.positions), decided, strict=True))

        loss_sum, readable = world.sum([loss_sum, readable])
        if not readable:
            raise DeploykitError(f"None of the {len(self.data)} held-out inputs of {self.data.path} can be read.")
        metric = self._metric(decisions) if has_metric else None
        return HeldOutScores(len(self.data), loss_sum / readable, task.main_metric, metric)

    def _loss_of_each_row(
        self, batch: WholeInputs, images: Tensor, outputs: Tensors, labels: list[Any] | None
    ) -> Tensor:
        objective = self.model.objective
        if self.teacher is not None:
            teachers = self._of_teacher.get(batch.positions[0]) or self.teacher(images)
            if not self.model.task.meaning.locates:  # boxes and masks would take too much memory
                self._of_teacher[batch.positions[0]] = teachers
            return objective.distance(outputs, teachers, self.temperature)
        assert labels is not None
        owners = np.repeat(batch.positions, batch.rows_per_input)
        of_rows = label_tensor(self.data.kind, [labels[at] for at in owners], batch.framings)
        return objective.supervised_loss(outputs, of_rows.to(images.device))

    def _metric(self, own: dict[int, Decision | None]) -> float | None:
        labels, task = self.data.labels, self.model.task
        assert labels is not None
        decisions = ChainMap(*self.world.gather(own))
        in_order = [decisions.get(position) for position in range(len(labels))]
        return evaluate(task, in_order, labels).metrics.get(task.main_metric)

"""Teaches a candidate what the user's model answers, in the one training loop. No label is used."""

import copy
from collections.abc import Generator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from deploykit.common.config.training import TrainingSettings
from deploykit.compiler.accelerate.rewrites import Candidate
from deploykit.compiler.accelerate.teacher import Teacher, View
from deploykit.compiler.graphs.network import FromNormalised
from deploykit.compiler.meaning.reader import Reader
from deploykit.compiler.objectives.regression import RegressionObjective
from deploykit.compiler.sources.originals import copy_of
from deploykit.compiler.training.devices import World, computes_in_bfloat16
from deploykit.compiler.training.loaders import Loader, TrainingBatch
from deploykit.compiler.training.loop import Trainer
from deploykit.compiler.training.samplers import Sampler
from deploykit.errors import DeploykitError
from deploykit.runtime.media.cpu import CpuFrontEnd

_SETTINGS = TrainingSettings(
    epochs=40, batch_size=32, distill=1, temperature=4, weight_decay=0.05, live_norm=True, augment=()
)
_LR_WITH_BATCH_NORM, _LR_WITHOUT = 3e-4, 2e-5
_LEAST_CROP = 0.65  # of each side


@dataclass
class _Lessons(Loader):
    """Mirrors inputs at random. It also crops those of a classifier, but not those of a model that measures."""

    teacher: Teacher

    def epoch(self, number: int, start: int = 0) -> Generator[TrainingBatch, None, None]:
        model = self.teacher.model
        for step, positions in list(enumerate(self.sampler.batches(number)))[start:]:
            random, views = np.random.default_rng(self.step_seed(number, step)), []
            for position in positions.tolist():
                size = random.uniform(_LEAST_CROP, 1, 2)
                crop = (*random.random(2) * (1 - size), *size) if model.task.scores_classes else None
                views.append(View(position, bool(random.integers(2)), crop))
            rows, answers = next(self.teacher.lessons(self.reader, views, len(views)), ([], torch.empty(0)))
            if not rows:
                raise DeploykitError(f"no input of a whole batch from {self.teacher.data.path} can be read")
            images = torch.from_numpy(self.preprocessing.normalise(np.stack(rows))).to(self.device)
            taught = model.objective.named(model.objective.from_linear(answers.to(self.device)))
            yield TrainingBatch(images, torch.zeros(len(rows)), taught)


def trained(candidate: Candidate, deadline: float, teacher: Teacher, seed: int, device: torch.device) -> Candidate:
    """The rewrite that trains all of a candidate's weights, until the `deadline` at the latest."""
    model, network = candidate.model, copy_of(candidate.network).requires_grad_()
    has_batch_norm = any(isinstance(part, nn.modules.batchnorm._BatchNorm) for part in network.modules())
    changes = {
        "lr": _LR_WITH_BATCH_NORM if has_batch_norm else _LR_WITHOUT,
        "amp": "bfloat16" if computes_in_bfloat16(device) else "none",
        "batch_size": max(2, _SETTINGS.batch_size // (model.spec.frames or 1)),
    }
    settings, objective, data = _SETTINGS.model_copy(update=changes), copy.copy(model.objective), teacher.data
    if isinstance(objective, RegressionObjective):
        objective.scale_to(next(teacher.lessons(model.reader, list(map(View, range(len(data)))), 64))[1])
    in_full = model.preprocessing.model_copy(update={"reduced_decoding": False})  # a crop needs more pixels
    reader = Reader(CpuFrontEnd(model.spec, in_full, model.sampling))
    lessons = _Lessons([data], data.kind, Sampler([len(data)], None, settings, seed, 0, 1), reader, device, teacher)
    student = FromNormalised(network, objective, model.spec, model.preprocessing).to(device)
    Trainer(student, network, None, lessons, None, settings, objective, World(device), deadline=deadline).run()
    return replace(candidate, model=replace(model, network=network.eval().cpu()), is_trained=True)

"""A candidate learns the teacher's answers, without labels."""

import math
import time

import numpy as np
import pytest
import torch
from torch import nn

from deploykit.common.bundle.reader import Bundle
from deploykit.common.config.recipes import build_recipe
from deploykit.compiler.accelerate import distilling
from deploykit.compiler.accelerate.distilling import trained
from deploykit.compiler.accelerate.rewrites import Candidate
from deploykit.compiler.accelerate.teacher import Teacher, View
from deploykit.compiler.meaning.prepared import prepare_model
from deploykit.compiler.planning.plan import Given, plan_export
from deploykit.compiler.training.monitor import Monitor
from deploykit.runtime.engines.registry import open_runtime
from tests.support import tiny_model

CPU = torch.device("cpu")


def prepared(module):
    return prepare_model(plan_export(build_recipe(), Given(module)))


@pytest.fixture
def teacher(float_bundle, photos):
    model = prepared(tiny_model())
    return Teacher(model, open_runtime(Bundle.open(float_bundle), device="cpu"), model.open_unlabelled(photos))


@torch.no_grad()
def error_of(network, teacher, views):
    rows, answers = next(teacher.lessons(teacher.model.reader, views, len(views)))
    logits = network(torch.tensor(np.stack(rows)))
    return float((logits - logits.mean(1, keepdim=True) - answers).norm() / answers.norm())


def test_the_teacher_answers_each_view_for_itself(teacher):
    views = [View(position, mirrored) for position in range(8) for mirrored in (False, True)]
    assert error_of(teacher.model.network, teacher, views) < 1e-3
    rows, _ = next(teacher.lessons(teacher.model.reader, views, 2))
    assert np.abs(rows[0][:, ::-1].astype(int) - rows[1]).mean() < np.abs(rows[0].astype(int) - rows[1]).mean() / 2


def test_training_brings_a_damaged_copy_nearer_to_the_teacher_and_leaves_the_copy_alone(teacher, monkeypatch):
    monkeypatch.setattr(distilling, "_LR_WITH_BATCH_NORM", 5e-3)
    damaged = tiny_model()
    nn.init.zeros_(damaged.fc.weight)
    candidate, views = Candidate.of(prepared(damaged)), list(map(View, range(30)))
    before = error_of(candidate.network, teacher, views)
    after = trained(candidate, math.inf, teacher, 0, CPU)
    assert error_of(after.network, teacher, views) < 0.5 * before
    assert error_of(candidate.network, teacher, views) == before


def test_training_ends_at_its_deadline(teacher, monkeypatch):
    steps = []
    monkeypatch.setattr(Monitor, "stepped", lambda _, step, *__: steps.append(step))
    trained(Candidate.of(teacher.model), time.monotonic(), teacher, 0, CPU)
    assert steps == [1, 2]

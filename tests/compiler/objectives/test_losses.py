"""The losses of the other tasks, against PyTorch's own or a value worked by hand."""

import math

import pytest
import torch
from torch import nn

from deploykit.common.core.outputs import Meaning
from deploykit.compiler.objectives.registry import make_objective

LOGITS = torch.randn(6, 3, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("inside", [None, "sigmoid"])
def test_one_logit_has_binary_cross_entropy_with_its_classs_weight(inside):
    labels = torch.tensor([0, 1, 0, 0, 1, 0])
    objective = make_objective(Meaning("binary", 1, "none" if inside else "sigmoid", inside))
    outputs = {"logits": LOGITS[:, :1].sigmoid() if inside else LOGITS[:, :1]}
    expected = nn.BCEWithLogitsLoss(pos_weight=torch.tensor(4.0), reduction="none")(LOGITS[:, 0], labels.float())
    found = objective.supervised_loss(outputs, labels, class_weights=torch.tensor([1.0, 4.0]))
    torch.testing.assert_close(found, expected)


def test_tags_have_binary_cross_entropy_summed_over_the_tags():
    labels = (LOGITS.flip(0) > 0).to(torch.uint8)
    found = make_objective(Meaning("multilabel", 3, "sigmoid")).supervised_loss({"logits": LOGITS}, labels)
    torch.testing.assert_close(found, 3 * nn.MultiLabelSoftMarginLoss(reduction="none")(LOGITS, labels.float()))


def test_the_triplet_loss_takes_the_farthest_partner_and_the_nearest_other():
    vectors = torch.tensor([[1.0, 0], [0, 2], [0.6, 0.8], [-3, 0]])
    objective = make_objective(Meaning("embedding", 2, "none"))
    losses = objective.supervised_loss({"embedding": vectors}, torch.tensor([0, 0, 1, 2]))
    expected = [math.log1p(math.exp(10 * 0.6)), math.log1p(math.exp(10 * 0.8)), 0, 0]  # the last two lack a partner
    assert losses.tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("task", ["binary", "multilabel", "embedding"])
def test_the_distance_is_zero_only_for_the_teachers_answer(task):
    width = 1 if task == "binary" else 3
    objective = make_objective(Meaning(task, width, "sigmoid"))
    teacher, student = objective.named(LOGITS[:, :width]), objective.named(LOGITS[:, :width] + 0.5)
    assert objective.distance(teacher, teacher).abs().max() < 1e-6
    assert objective.distance(student, teacher).min() > 1e-3

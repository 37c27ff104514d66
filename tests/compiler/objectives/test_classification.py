"""The expected values are worked by hand."""

import pytest
import torch

from deploykit.common.core.outputs import Meaning
from deploykit.compiler.objectives.classification import ClassificationObjective

SOFTMAX = ClassificationObjective(Meaning("classification", 2))
EVEN = {"logits": torch.zeros(1, 2)}
SKEWED = {"logits": torch.tensor([[0.75, 0.25]]).log()}
DIVERGENCE = 0.75 * 0.405465 - 0.25 * 0.693147  # 0.75 ln 1.5 + 0.25 ln 0.5


def test_the_distance_is_the_divergence_of_the_scores():
    assert SOFTMAX.distance(EVEN, SKEWED).item() == pytest.approx(DIVERGENCE, abs=1e-5)


def test_a_temperature_softens_the_scores_and_keeps_the_gradients_size():
    distance = SOFTMAX.distance(EVEN, {"logits": 2 * SKEWED["logits"]}, temperature=2)
    assert distance.item() == pytest.approx(4 * DIVERGENCE, abs=1e-5)


def test_a_sigmoid_is_a_choice_between_a_class_and_nothing():
    three_to_one = {"logits": torch.tensor([[3.0]]).log()}
    distance = ClassificationObjective(Meaning("classification", 1, "sigmoid")).distance(
        {"logits": torch.zeros(1, 1)}, three_to_one
    )
    assert distance.item() == pytest.approx(DIVERGENCE, abs=1e-5)


def test_label_smoothing_spreads_over_all_classes():
    loss = SOFTMAX.supervised_loss(SKEWED, torch.tensor([0]), smoothing=0.2)
    assert loss.item() == pytest.approx(0.9 * 0.287682 + 0.1 * 1.386294, abs=1e-5)


def test_the_margin_is_the_lead_over_the_second_class():
    assert SOFTMAX.margin({"logits": torch.tensor([[1.0, 5, 3], [2, 0, 1]])}).item() == 3

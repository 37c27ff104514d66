"""Scores are compared with PyTorch's, and metrics with scikit-learn's."""

import numpy as np
import pytest
import torch
from sklearn.metrics import accuracy_score, top_k_accuracy_score

from deploykit.common.core.classes import Classes
from deploykit.common.core.outputs import Meaning
from deploykit.common.tasks.classification import Classification, Ranking
from deploykit.common.tasks.evaluation import agreement, decide_each, evaluate

LOGITS = np.random.default_rng(0).normal(0, 3, (200, 12)).astype(np.float32)
LABELS = np.random.default_rng(1).integers(12, size=200).tolist()
TASK = Classification(Classes.numbered(12), Meaning("classification", 12))


@pytest.mark.parametrize(
    ("score", "function"), [("softmax", torch.nn.Softmax(1)), ("sigmoid", torch.sigmoid), ("none", torch.clone)]
)
def test_predictions_are_pytorchs_top_scores(score, function):
    task = Classification(Classes.numbered(12), Meaning("classification", 12, score))
    expected = function(torch.tensor(LOGITS).double()).topk(5)
    predictions = [shown.predictions for shown in task.show(task.answers({"logits": LOGITS}), 5)]
    assert [[each.index for each in row] for row in predictions] == expected.indices.tolist()
    np.testing.assert_allclose([[each.score for each in row] for row in predictions], expected.values, rtol=1e-5)


def test_of_equal_scores_the_lower_class_comes_first():
    (best,) = TASK.show(TASK.answers({"logits": np.array([[0, 1] * 6], np.float32)}), 8)
    assert [each.index for each in best.predictions] == [1, 3, 5, 7, 9, 11, 0, 2]


@pytest.mark.parametrize("topk", [5, 40, 500])
@pytest.mark.parametrize("spread", [1, 100])  # at 100, most scores are too small for float32
def test_the_order_is_that_of_the_logits_for_any_count_and_spread(topk, spread):
    logits = np.random.default_rng(0).normal(0, spread, (3, 100)).astype(np.float32)
    task = Classification(Classes.numbered(100), Meaning("classification", 100))
    indices = [[each.index for each in best.predictions] for best in task.show(task.answers({"logits": logits}), topk)]
    assert indices == torch.tensor(logits).topk(min(topk, 100)).indices.tolist()


def test_metrics_are_scikit_learns():
    metrics = evaluate(TASK, decide_each(TASK, {"logits": LOGITS}), LABELS).metrics
    assert metrics["top1"] == pytest.approx(accuracy_score(LABELS, LOGITS.argmax(1)))
    assert metrics["top5"] == pytest.approx(top_k_accuracy_score(LABELS, LOGITS, k=5))


def test_an_output_that_is_not_finite_is_wrong_and_disagrees():
    broken = LOGITS[:4].copy()
    broken[0, 0] = np.nan
    evaluation = evaluate(TASK, decide_each(TASK, {"logits": broken}), LOGITS[:4].argmax(1).tolist())
    assert evaluation.failed == 1
    assert evaluation.metrics["top1"] == 0.75
    assert agreement(TASK, {"logits": broken}, {"logits": LOGITS[:4]}) == 0.75


def test_a_videos_frames_are_averaged_as_scores_and_not_as_logits():
    frames = np.zeros((3, 12), np.float32)
    frames[0, 0], frames[1:, 1] = 100, 10
    (decision,) = decide_each(TASK, {"logits": frames}, rows_per_input=[3])
    assert decision.classes[0] == 1


def test_the_advice_for_numbers_sorted_as_text_names_a_label_file():
    as_text = sorted(range(12), key=str)
    decisions = [Ranking((as_text.index(label),), (1,)) for label in LABELS]
    assert "`labels` and a file that lists the numbers in that order" in TASK.doubt_about_labels(decisions, LABELS)

"""Each task's metrics against scikit-learn's, and what its gate can see."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sklearn
from sklearn.neighbors import NearestNeighbors

from deploykit import UsageError
from deploykit.common.bundle.measurements import GateLimits
from deploykit.common.core.classes import Classes
from deploykit.common.core.outputs import Meaning
from deploykit.common.tasks.evaluation import decide_each
from deploykit.common.tasks.registry import make_task
from deploykit.runtime.checks.intervals import estimate

SEEDS = st.integers(0, 10**6)


def binary(threshold=None):
    return make_task(Classes.numbered(2), Meaning("binary", 1, "sigmoid", threshold=threshold))


def multilabel(width):
    return make_task(Classes.numbered(width), Meaning("multilabel", width, "sigmoid"))


def embedding(width):
    return make_task(Classes(labels=()), Meaning("embedding", width, "none"))


def decided(task, values):
    return decide_each(task, {task.outputs[0].name: np.array(values, np.float32).reshape(len(values), -1)})


def rare_positives(seed, count=2000, gap=3):
    """One input in twenty is positive. The logits are rounded, so that some tie."""
    truth = np.arange(count) % 20 == 0
    logits = np.random.default_rng(seed).normal(size=count) + gap * (truth - 0.7)
    return logits.round(1).astype(np.float32), truth.astype(int).tolist()


def verdicts(task, ours, theirs, labels=None):
    ours, theirs = decided(task, ours), decided(task, theirs)
    if labels is None:
        comparisons = task.compare_without_labels(ours, theirs)
    else:
        comparisons = task.compare_on_labels(ours, theirs, labels, task)
    estimates = [estimate(each, GateLimits(agreement=0.9), len(ours)) for each in comparisons]
    return {each.measure: each.verdict for each in estimates}


@given(SEEDS, st.sampled_from([0.21, 0.52, 0.9]))
def test_binary_metrics_are_scikit_learns(seed, threshold):
    logits, labels = rare_positives(seed, 200)
    chosen = 1 / (1 + np.exp(-logits.astype(float))) >= threshold
    task = binary(threshold)
    assert task.metrics(decided(task, logits), labels) == pytest.approx(
        {
            "auc": sklearn.roc_auc_score(labels, logits),
            "precision": sklearn.precision_score(labels, chosen, zero_division=0),
            "recall": sklearn.recall_score(labels, chosen),
            "f1": sklearn.f1_score(labels, chosen),
        }
    )


@given(SEEDS)
def test_multilabel_metrics_are_scikit_learns(seed):
    random = np.random.default_rng(seed)
    truth = (random.random((60, 4)) < 0.3).astype(np.uint8)
    truth[0] = 1
    logits = (random.normal(size=truth.shape) + 2.0 * truth - 1).round(1) + 0.05
    task = multilabel(4)
    assert task.metrics(decided(task, logits), list(truth)) == pytest.approx(
        {
            "map": sklearn.average_precision_score(truth, logits),
            "f1": sklearn.f1_score(truth, logits > 0, average="micro"),
        }
    )


def test_the_mean_recall_is_scikit_learns_balanced_accuracy():
    random = np.random.default_rng(0)
    labels = random.choice(3, 200, p=[0.8, 0.15, 0.05])
    logits = random.normal(size=(200, 3)) + np.eye(3)[labels]
    task = make_task(Classes.numbered(3), Meaning("classification", 3))
    found = task.metrics(decided(task, logits), labels.tolist())["balanced"]
    assert found == pytest.approx(sklearn.balanced_accuracy_score(labels, logits.argmax(1)))


def test_recall_of_the_nearest_neighbour_is_scikit_learns():
    random = np.random.default_rng(0)
    labels = np.arange(700) % 7  # more than are compared at once
    vectors = random.normal(size=(700, 8)) + 2 * np.eye(8)[labels]
    nearest = NearestNeighbors(n_neighbors=1, metric="cosine").fit(vectors).kneighbors()[1][:, 0]
    task = embedding(8)
    found = task.metrics(decided(task, vectors), labels.tolist())
    assert found == pytest.approx({"recall_at_1": (labels[nearest] == labels).mean()})


@pytest.mark.parametrize(("recall", "precision"), [(0.9, None), (None, 0.8), (0.5, 0.6)])
def test_the_picked_threshold_is_the_best_point_of_scikit_learns_curve(recall, precision):
    logits, labels = rare_positives(1)
    precisions, recalls, _ = sklearn.precision_recall_curve(labels, logits)
    fitting = (recalls >= (recall or 0)) & (precisions >= (precision or 0))
    picked = binary().pick_threshold(decided(binary(), logits), labels, recall, precision)
    if precision is None:
        assert picked.precision == pytest.approx(precisions[fitting].max())
    else:
        assert picked.recall == pytest.approx(recalls[fitting].max())
    at_picked = binary(picked.threshold).metrics(decided(binary(), logits), labels)
    assert at_picked["recall"] == picked.recall
    assert at_picked["precision"] == picked.precision


def test_a_precision_that_no_threshold_gives_is_refused():
    logits, labels = rare_positives(1, gap=1)
    with pytest.raises(UsageError, match=r"No threshold gives a precision of 99\.0% here: the most is"):
        binary().pick_threshold(decided(binary(), logits), labels, 0.9, 0.99)


def test_the_same_scores_pass_every_binary_gate():
    logits, labels = rare_positives(0, 8000)
    assert set(verdicts(binary(), logits, logits, labels).values()) == {"pass"}


def test_a_shift_of_all_scores_keeps_auc_and_fails_recall():
    logits, labels = rare_positives(0, 8000)
    found = verdicts(binary(), logits - 2, logits, labels)
    assert found["AUC kept"] == "pass"
    assert found["recall kept"] == "fail"


def test_noise_fails_auc():
    logits, labels = rare_positives(0)
    assert verdicts(binary(), rare_positives(1, gap=0)[0], logits, labels)["AUC kept"] == "fail"


def test_without_labels_the_rare_class_is_judged_by_itself():
    logits, _ = rare_positives(0)
    found = verdicts(binary(), logits - 9, logits)
    assert found == {"agreement on positives": "fail", "agreement on negatives": "pass"}


def test_a_lost_rare_class_passes_top1_and_fails_the_mean_recall():
    labels = (np.arange(8000) % 200 == 0).astype(int)
    task = make_task(Classes.numbered(2), Meaning("classification", 2))
    found = verdicts(task, np.eye(2)[0 * labels], np.eye(2)[labels], labels.tolist())
    assert found == {"top-1 kept": "pass", "mean recall kept": "fail"}


def test_a_lost_tag_fails_with_labels_and_without():
    random = np.random.default_rng(0)
    truth = (random.random((600, 3)) < 0.3).astype(np.uint8)
    logits = random.normal(size=truth.shape) + 6.0 * truth - 3
    ruined = logits.copy()
    ruined[:, 0] = -5
    assert verdicts(multilabel(3), logits, logits, list(truth)) == {"mAP kept": "pass"}
    assert verdicts(multilabel(3), ruined, logits, list(truth)) == {"mAP kept": "fail"}
    assert verdicts(multilabel(3), ruined, logits) == {"tag overlap": "fail"}


def test_inputs_that_no_model_tags_prove_nothing():
    untagged = np.full((600, 3), -5.0)
    assert verdicts(multilabel(3), untagged, untagged) == {"tag overlap": "warn"}


def test_vectors_in_another_space_keep_recall_and_fail_the_cosine():
    labels = np.arange(800) % 4
    vectors = np.random.default_rng(0).normal(size=(800, 4)) + 6 * np.eye(4)[labels]
    found = verdicts(embedding(4), vectors[:, ::-1], vectors, labels.tolist())
    assert found == {"recall@1 kept": "pass", "cosine": "fail"}

"""The gate tells a bad engine from a good one by the scores, with far fewer inputs than right answers would need."""

import numpy as np
import pytest

from deploykit.common.bundle.measurements import GateLimits, worst_of
from deploykit.common.core.classes import Classes
from deploykit.common.core.outputs import Meaning
from deploykit.common.tasks.evaluation import decide_each, expected_loss
from deploykit.common.tasks.registry import make_task
from deploykit.runtime.checks.gate import against_float

INPUTS = 4000


def engine(noise, sharpness=1.0, name="classification", width=10):
    """A model that is right on about 85% of its inputs, and a copy of it with noise on its logits."""
    random = np.random.default_rng(0)
    labels = random.integers(max(width, 2), size=INPUTS)
    logits = random.normal(size=(INPUTS, width))
    if width == 1:
        logits += (2.0 * labels - 1)[:, None]
    else:
        logits[np.arange(INPUTS), labels] += 2.7
    score = "softmax" if name == "classification" else "sigmoid"
    task = make_task(Classes.numbered(max(width, 2)), Meaning(name, width, score))
    noisy = logits + noise * random.normal(size=logits.shape)
    ours, theirs = (decide_each(task, {"logits": sharpness * each}) for each in (noisy, logits))
    return task, ours, theirs, labels.tolist()


def top1_lost(task, ours, theirs, labels):
    return 1 - task.metrics(ours, labels)["top1"] / task.metrics(theirs, labels)["top1"]


def verdicts(task, ours, theirs, labels, size, trials=20, **limits):
    random = np.random.default_rng(1)
    for _ in range(trials):
        rows = random.integers(INPUTS, size=size)
        own, other, truth = (each and [each[row] for row in rows] for each in (ours, theirs, labels))
        on_labels = task.compare_on_labels(own, other, truth, task)[:1] if truth else []
        yield worst_of(against_float(task, own, other, on_labels, GateLimits(**limits))).verdict


@pytest.mark.parametrize("sharpness", [0.05, 1, 10])
def test_the_estimate_is_near_the_real_loss_however_sure_the_model_sounds(sharpness):
    task, ours, theirs, labels = engine(0.5, sharpness)
    assert expected_loss(task, ours, theirs).value == pytest.approx(top1_lost(task, ours, theirs, labels), rel=0.4)


@pytest.mark.parametrize("size", [48, 400])
@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize(
    ("noise", "lost", "is_refused"), [(0.41, (0.045, 0.055), True), (0.05, (-0.003, 0.003), False)]
)
def test_a_bad_engine_is_refused_and_a_good_one_is_not(size, labelled, noise, lost, is_refused):
    task, ours, theirs, labels = engine(noise)
    assert lost[0] < top1_lost(task, ours, theirs, labels) < lost[1]
    found = list(verdicts(task, ours, theirs, labels if labelled else None, size))
    assert sum((verdict == "fail") != is_refused for verdict in found) <= 1


def test_without_labels_only_differences_too_few_to_matter_pass():
    task, ours, theirs, _ = engine(0.1)
    assert set(verdicts(task, ours, theirs, None, 4000, trials=1)) == {"warn"}
    assert set(verdicts(task, ours, theirs, None, 4000, trials=1, kept=0.9)) == {"pass"}
    assert set(verdicts(task, theirs, theirs, None, 1000, trials=1)) == {"pass"}


def test_an_agreement_that_the_user_sets_is_all_that_counts():
    task, ours, theirs, _ = engine(0.5)
    assert set(verdicts(task, ours, theirs, None, 400, trials=2, agreement=0.7)) == {"pass"}


@pytest.mark.parametrize(("name", "width"), [("binary", 1), ("multilabel", 10)])
def test_other_tasks_are_judged_by_their_scores_too(name, width):
    for noise, expected in ((0.02, "warn"), (1, "fail")):
        task, ours, theirs, _ = engine(noise, name=name, width=width)
        assert set(verdicts(task, ours, theirs, None, 48, trials=3)) == {expected}


def test_an_input_that_only_the_engine_fails_on_is_lost():
    task, _, theirs, _ = engine(0)
    assert expected_loss(task, [None] * 400 + theirs[400:], theirs).value == pytest.approx(0.1)

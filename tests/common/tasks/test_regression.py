"""A regressor's metrics against scikit-learn's, its gate on planted errors, and its labels."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn import metrics

from deploykit import UsageError
from deploykit.common.bundle.measurements import GateLimits, worst_of
from deploykit.common.core.classes import Classes
from deploykit.common.core.outputs import Meaning
from deploykit.common.datasets.dataset import open_dataset
from deploykit.common.tasks.registry import make_task
from deploykit.runtime.checks.gate import against_float

CLASSES = Classes(labels=("millimetres", "radians"))
TASK = make_task(CLASSES, Meaning(task="regression", width=2, score="none"))
SPREAD = np.array([500, 0.1])
NORMAL = np.random.default_rng(0).normal(size=(3, 300, 2))
TRUTH = (2000, 0) + SPREAD * NORMAL[0]
FLOAT = TRUTH + 0.2 * SPREAD * NORMAL[1]


def test_the_metrics_are_scikit_learns():
    scores = {"mae": metrics.mean_absolute_error, "rmse": metrics.root_mean_squared_error, "r2": metrics.r2_score}
    decisions = TASK.decide(FLOAT)
    assert TASK.metrics(decisions, TRUTH) == pytest.approx({name: of(TRUTH, FLOAT) for name, of in scores.items()})
    second = {name: of(TRUTH[:, 1], FLOAT[:, 1]) for name, of in scores.items()}
    assert TASK.by_class(decisions, TRUTH)[1].metrics == pytest.approx(second)
    assert TASK.metrics([None] * len(TRUTH), TRUTH)["r2"] == pytest.approx(0, abs=1e-9)


def gate(engine, labelled):
    ours, theirs = TASK.decide(engine), TASK.decide(FLOAT)
    on_labels = TASK.compare_on_labels(ours, theirs, TRUTH, TASK) if labelled else []
    return worst_of(against_float(TASK, ours, theirs, on_labels, GateLimits()))


@pytest.mark.parametrize("labelled", [True, False])
def test_the_gate_sees_noise_in_the_value_with_the_smaller_unit(labelled):
    assert gate(FLOAT + 0.005 * SPREAD * NORMAL[2], labelled).verdict == "pass"
    assert gate(FLOAT + (0, 0.2) * SPREAD * NORMAL[2], labelled).verdict == "fail"


def test_what_is_kept_is_floats_error_over_the_engines():
    assert gate(TRUTH + 1.25 * (FLOAT - TRUTH), labelled=True).value == pytest.approx(0.8)


def test_without_labels_the_error_is_relative_to_the_spread_and_not_to_the_size():
    found = gate(FLOAT + 0.3 * FLOAT.std(axis=0), labelled=False)
    assert str(found) == "differs from float by 30.0% of its spread (95% interval 29.9% to 30.1%; allowed 10.0%)"


def labels_of(text, folder, classes=CLASSES):
    for name in "ab":
        Image.new("RGB", (8, 8)).save(folder / f"{name}.png")
    Path(folder, "list.csv").write_text(text)
    return np.array(open_dataset(folder / "list.csv", classes, kind="numbers").labels).tolist()


@pytest.mark.parametrize(
    "text",
    [
        "a.png 1200 -0.5\nb.png 3 0.25",
        "id,path,Radians,note,millimetres\n1,a.png,-0.5,x,1.2e3\n2,b.png,.25,y,3",
        "path;x;y\na.png;1200;\N{MINUS SIGN}0,5\nb.png;3;0,25",
        'path,target,age\na.png,"[1200.0, -0.5]",7\nb.png,"[3.0, 0.25]",8',
    ],
)
def test_each_form_of_list_gives_the_same_numbers(text, tmp_path):
    assert labels_of(text, tmp_path) == [[1200, -0.5], [3, 0.25]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.png,1,2\nb.png,3", "line 2: it has 1 numbers for the model's 2"),
        ("a.png,1,2\nb.png,nan,3", "line 2: 'nan' is not a plain number"),
        ("a.png;1,200;2\nb.png;3;4", "line 1: '1,200' is not"),
        ("a.png;1.200;2,5\nb.png;3;4", "line 1: '1.200' is not"),
    ],
)
def test_a_number_that_is_missing_or_ambiguous_is_refused(text, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        labels_of(text, tmp_path)

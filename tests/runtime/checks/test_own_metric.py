from functools import partial

from sklearn.metrics import fbeta_score

from deploykit.runtime.checks.own_metric import OwnMetric


def recall(labels, scores):
    return 0.5


def test_a_metric_is_named_after_its_function_but_never_as_one_of_the_tasks_own():
    assert OwnMetric(partial(fbeta_score, beta=2)).name == "fbeta_score"
    assert OwnMetric(lambda labels, scores: 1).name == "own metric"
    assert OwnMetric(recall).name == "own recall"

"""The statistics of a review, on pools whose truth is known. The true class is always 0."""

import numpy as np
import pytest
from scipy import stats

from deploykit.common.bundle.measurements import Level
from deploykit.common.tasks.binary import Binary
from deploykit.common.tasks.classification import Classification
from deploykit.common.tasks.multilabel import MultiLabel
from deploykit.runtime.checks import sequential
from deploykit.runtime.checks.evidence import UNKNOWN, Pair, Pool, Truth


def pair(ours, theirs):
    return Pair(frozenset(ours), frozenset(theirs))


LOST, GAINED, SAME = pair([1], [0]), pair([0], [1]), pair([0], [0])
ZERO = Truth(frozenset([0]))
LEVELS = {"top-1": Level(300, 300, 270)}


def pool_of(pairs, task=Classification, levels=LEVELS):
    return Pool({row.to_bytes(4): each for row, each in enumerate(pairs)}, task.tallies, levels)


def drawn(random, lost, gained, size=2000):
    return [(LOST, GAINED, SAME)[kind] for kind in random.choice(3, size, p=[lost, gained, 1 - lost - gained])]


def verdicts(pool, truths, keep=0.99):
    return [each.verdict for each in pool.judge(truths, keep)[0]]


def reviewed(pairs, skips=None):
    """Labels five at a time, and stops at the first verdict. Returns it, and how many inputs were looked at."""
    pool, truths = pool_of(pairs), {}
    waiting = list(pool.differing.items())
    while verdicts(pool, truths) == ["warn"] and (more := waiting[len(truths) : len(truths) + 5]):
        truths |= {digest: UNKNOWN if pairs[row] == skips else ZERO for digest, row in more}
    return verdicts(pool, truths)[0], len(truths)


def share_passed(gained, skips=None):
    random = np.random.default_rng(0)
    return np.mean([reviewed(drawn(random, gained + 0.009, gained), skips)[0] == "pass" for _ in range(80)])


@pytest.mark.parametrize(("gained", "skips"), [(0, None), (0.004, None), (0.004, LOST)])
def test_an_engine_that_keeps_exactly_what_is_wanted_is_seldom_passed(gained, skips):
    assert share_passed(gained, skips) <= 0.05


def test_a_laxer_rule_would_be_noticed(monkeypatch):
    monkeypatch.setattr(sequential, "_GOAL", sequential._GOAL - np.log(50))
    assert share_passed(0.004) > 0.05


def test_a_good_engine_is_passed_and_a_bad_one_failed_long_before_all_is_labelled():
    random = np.random.default_rng(0)
    for lost, expected in ((0.01, "pass"), (0.06, "fail")):
        pairs = drawn(random, lost, 0.01, 20_000)
        verdict, labels = reviewed(pairs)
        assert verdict == expected
        assert labels < sum(each != SAME for each in pairs) / 4


def test_skips_neither_pass_a_bad_engine_nor_fail_a_good_one():
    random = np.random.default_rng(0)
    assert reviewed(drawn(random, 0.04, 0.01), skips=LOST)[0] == "warn"
    assert reviewed(drawn(random, 0.04, 0.04), skips=GAINED)[0] == "warn"


def test_few_differences_pass_without_labels_only_if_float_is_right_often_enough():
    pairs = [LOST] * 24 + [SAME] * 4976
    (estimate,), _ = pool_of(pairs).judge({}, 0.99)
    most_lost, least_right = stats.gamma.ppf(0.99, 25) / 5000, stats.beta.ppf(0.005, 270, 31)
    assert estimate.interval[0] == pytest.approx(1 - most_lost / least_right, abs=2e-4)
    assert estimate.verdict == "pass"
    assert verdicts(pool_of(pairs, levels={}), {}) == ["warn"]
    assert verdicts(pool_of(pairs, levels={"top-1": Level(300, 300, 150)}), {}) == ["warn"]


def test_the_advice_is_about_what_it_then_takes():
    pairs = ([SAME] * 49 + [LOST] + [SAME] * 49 + [GAINED]) * 100
    assert reviewed(pairs)[1] == pytest.approx(pool_of(pairs).judge({}, 0.99)[1].to_label, rel=0.4)
    enough = pool_of(pairs[:300]).judge({}, 0.99)[1].inputs_to_decide
    assert (reviewed(pairs[: enough // 2])[0], reviewed(pairs[:enough])[0]) == ("warn", "pass")


def test_a_rare_positive_class_cannot_hide_behind_the_negatives():
    pool = pool_of(([pair([0], [0])] * 196 + [pair([1], [1])] * 3 + [pair([0], [1])]) * 50, Binary, {})
    assert verdicts(pool, dict.fromkeys(pool.differing, Truth(frozenset([1])))) == ["fail", "pass"]


def test_balanced_labels_do_not_vouch_for_the_precision_on_a_rare_class():
    level = Level(inputs=1000, given=500, right=475)  # a recall and a specificity of 95%
    share_given, precision = 0.01 * 0.95 + 0.99 * 0.05, 0.01 * 0.95 / (0.01 * 0.95 + 0.99 * 0.05)
    assert sequential.level_range(level, 0.5)[0] > 0.9
    assert sequential.level_range(level, share_given)[0] < precision


def test_lost_tags_and_false_tags_are_judged_apart():
    for changed, truth, expected in (
        (pair([0], [0, 1]), [0, 1], ["fail", "pass"]),
        (pair([0, 1], [0]), [0], ["pass", "fail"]),
    ):
        pool = pool_of(([SAME] * 9 + [changed]) * 500, MultiLabel, {})
        assert verdicts(pool, dict.fromkeys(pool.differing, Truth(frozenset(truth)))) == expected


def test_another_class_is_neither_a_gain_nor_a_loss():
    (tally,) = Classification.tallies
    assert LOST.change(tally, UNKNOWN) == (-1, 1)
    assert LOST.change(tally, Truth(among=frozenset([0, 1]))) == (0, 0)
    assert LOST.change(tally, Truth(among=frozenset([0, 2]))) == (0, 1)  # from the review of another engine


def test_a_tag_counts_the_same_on_an_input_that_has_many():
    many, lost = pair(range(10), range(10)), pair(range(9), range(10))
    pool = pool_of(([SAME] * 180 + [many] * 13 + [lost] * 7) * 25, MultiLabel, {})  # which keeps 98.2% of the tags
    recall, _ = pool.judge(dict.fromkeys(pool.differing, Truth(frozenset(range(10)))), 0.99)[0]
    assert recall.interval[0] < 1 - 7 / 380 < recall.interval[1]

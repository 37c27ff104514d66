"""The search on made-up answers, whose true accuracy is known."""

import numpy as np
import pytest

from deploykit.common.core.classes import Classes
from deploykit.common.core.outputs import Meaning
from deploykit.common.tasks.classification import Ranking
from deploykit.common.tasks.registry import make_task
from deploykit.compiler.accelerate.search import Search, Trial

TASK = make_task(Classes.numbered(2), Meaning("classification", 2))
COUNT = 1000
LABELS = [number % 2 for number in range(COUNT)]
RIGHT = [Ranking((label, 1 - label), (1, 0)) for label in LABELS]
WRONG = [Ranking((1 - label, label), (1, 0)) for label in LABELS]
RISING = np.linspace(0.5, 1, COUNT)


def trial(wrong, time):
    """The inputs are in the order of their confidence, and the candidate errs on those that are `wrong`."""
    decisions = [(WRONG if position in wrong else RIGHT)[position] for position in range(COUNT)]
    return Trial(None, time, dict(enumerate(decisions)), dict(enumerate(RISING)))


def safe_choices(tried, labels=LABELS):
    search = Search(TASK, RIGHT, labels, 0.99)
    return search.safe(search.choices(tried))


@pytest.mark.parametrize("labels", [LABELS, None])
def test_a_cheap_candidate_hands_on_just_the_inputs_that_it_gets_wrong(labels):
    fastest, *safer = safe_choices(trial(range(100), time=0.3), labels)
    assert (fastest.handed_on, fastest.speedup) == pytest.approx((0.1, 2.5))
    assert [each.handed_on for each in safer[:2]] == pytest.approx([0.13, 0.16])


def test_one_that_is_sure_of_its_errors_or_gains_no_time_has_no_choice():
    assert not safe_choices(trial(range(900, 1000), time=0.3))
    assert not safe_choices(trial((), time=0.97))


def test_an_input_without_a_confidence_is_always_handed_on():
    tried = trial(range(950, 1000), time=0.3)
    tried.confidences = dict(enumerate(RISING[:950]))
    assert (safe_choices(tried)[0].min_confidence, safe_choices(tried)[0].handed_on) == (0, 0.05)


def test_the_margin_keeps_most_lucky_candidates_out():
    """Each of them truly keeps 98.5%, on inputs that no threshold hands on."""
    random = np.random.default_rng(0)
    search = Search(TASK, RIGHT, LABELS, 0.99)
    unworthy = [search.choices(trial(set(500 + np.flatnonzero(random.random(500) < 0.03)), 0.5)) for _ in range(100)]
    look_good = [choices for choices in unworthy if choices[0].kept >= 0.99]
    chosen = [choices for choices in look_good if search.safe(choices)]
    assert len(look_good) >= 8
    assert len(chosen) <= len(look_good) / 4


def test_a_few_inputs_cannot_show_that_anything_is_kept():
    assert not Search(TASK, RIGHT[:30], LABELS[:30], 0.99).can_show_keep()
    assert Search(TASK, RIGHT[:30], LABELS[:30], 0.9).can_show_keep()

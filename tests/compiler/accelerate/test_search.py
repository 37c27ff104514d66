"""The search on made-up answers, whose true accuracy is known."""

import numpy as np
import pytest

from deploykit.common.core.classes import Classes
from deploykit.common.core.outputs import Meaning
from deploykit.common.tasks.classification import Ranking
from deploykit.common.tasks.registry import make_task
from deploykit.compiler.accelerate.candidates import Candidate
from deploykit.compiler.accelerate.search import Search, Trial
from tests.support import PREPROCESSING, SPEC

TASK = make_task(Classes.numbered(2), Meaning("classification", 2))
COUNT = 1000
LABELS = [number % 2 for number in range(COUNT)]
RIGHT = [Ranking((label, 1 - label), (1, 0)) for label in LABELS]
WRONG = [Ranking((1 - label, label), (1, 0)) for label in LABELS]
RISING = np.linspace(0.5, 1, COUNT)


def trial(wrong, time, dropped=()):
    """The inputs are in the order of their confidence, and the candidate errs on those that are `wrong`."""
    decisions = [(WRONG if position in wrong else RIGHT)[position] for position in range(COUNT)]
    return Trial(Candidate(SPEC, PREPROCESSING, dropped), decisions, RISING, time)


def best_of(*trials, labels=LABELS, keep=0.99):
    search = Search(TASK, RIGHT, labels, keep)
    return search.best([search.choices(each) for each in trials])


@pytest.mark.parametrize("labels", [LABELS, None])
def test_a_cheap_candidate_hands_on_just_the_inputs_that_it_gets_wrong(labels):
    cheap, exact = trial(range(100), time=0.3), trial((), time=0.6)
    best = best_of(exact, cheap, labels=labels)
    assert best.trial is cheap
    assert best.handed_on == pytest.approx(0.1)
    assert best.speedup == pytest.approx(2.5)


def test_one_that_is_sure_of_its_errors_loses_to_a_slower_one():
    exact = trial((), time=0.6)
    best = best_of(trial(range(900, 1000), time=0.3), exact)
    assert best.trial is exact
    assert best.handed_on == 0


def test_nothing_is_faster_is_an_answer():
    assert best_of(trial((), time=0.97), trial(range(600), time=0.1)) is None


def test_the_simpler_candidate_wins_a_tie():
    simple = trial((), time=0.505)
    assert best_of(trial((), time=0.5, dropped=("block",)), simple).trial is simple


def test_the_margin_keeps_most_lucky_candidates_out():
    """Each of them truly keeps 98.5%, on inputs that no threshold hands on."""
    random = np.random.default_rng(0)
    search = Search(TASK, RIGHT, LABELS, 0.99)
    unworthy = [search.choices(trial(set(500 + np.flatnonzero(random.random(500) < 0.03)), 0.5)) for _ in range(100)]
    look_good = [choices for choices in unworthy if choices[0].kept >= 0.99]
    chosen = [choices for choices in look_good if search.best([choices])]
    assert len(look_good) >= 8
    assert len(chosen) <= len(look_good) / 4


def test_the_safer_choices_hand_more_on_and_are_still_faster():
    best = best_of(trial(range(100), time=0.65))
    safer = Search(TASK, RIGHT, LABELS, 0.99).safer_than(best)
    assert [choice.handed_on for choice in safer] == pytest.approx([0.2])  # at 35% it would gain nothing


def test_a_few_inputs_cannot_show_that_anything_is_kept():
    assert not Search(TASK, RIGHT[:30], LABELS[:30], 0.99).can_show_keep()
    assert Search(TASK, RIGHT[:30], LABELS[:30], 0.9).can_show_keep()

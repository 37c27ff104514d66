"""Top-1 and top-5 of a compiled engine, from file bytes."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from deploykit.datasets.dataset import Dataset
from deploykit.errors import InputError
from deploykit.predictor import Predictor
from deploykit.progress import track

log = logging.getLogger(__name__)

Ranking = tuple[int, ...]
"""An input's five best classes, best first. Empty if it could not be read."""


@dataclass(frozen=True)
class Evaluation:
    """A failed file counts as wrong."""

    count: int
    failed: int
    top1: float
    top5: float


def rank(predictor: Predictor, data: Dataset) -> list[Ranking]:
    rankings: list[Ranking] = []
    description = f"Evaluating {predictor.precision}"
    for outcome in track(predictor.predict_many(data, topk=5), description, len(data)):
        if isinstance(outcome, InputError):
            log.warning("%s", outcome)
            rankings.append(())
        else:
            rankings.append(tuple(prediction.index for prediction in outcome.predictions))
    return rankings


def score(rankings: Sequence[Ranking], labels: Sequence[int]) -> Evaluation:
    pairs = list(zip(rankings, labels, strict=True))
    return Evaluation(
        count=len(pairs),
        failed=sum(not ranking for ranking in rankings),
        top1=sum(label in ranking[:1] for ranking, label in pairs) / len(pairs),
        top5=sum(label in ranking for ranking, label in pairs) / len(pairs),
    )


def by_class(rankings: Sequence[Ranking], labels: Sequence[int]) -> dict[int, Evaluation]:
    """For the classes that have inputs, worst first."""
    grouped: dict[int, list[Ranking]] = {}
    for ranking, label in zip(rankings, labels, strict=True):
        grouped.setdefault(label, []).append(ranking)
    scores = {label: score(own, [label] * len(own)) for label, own in grouped.items()}
    return dict(sorted(scores.items(), key=lambda entry: (entry[1].top1, entry[0])))


def confusions(rankings: Sequence[Ranking], labels: Sequence[int]) -> Counter[tuple[int, int]]:
    """How often each true class was taken for each other one."""
    return Counter((label, own[0]) for own, label in zip(rankings, labels, strict=True) if own and own[0] != label)

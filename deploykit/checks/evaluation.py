"""Top-1 and top-5 of a compiled engine, from file bytes."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from deploykit.datasets.dataset import Dataset
from deploykit.errors import InputError
from deploykit.host.progress import track
from deploykit.inference.streaming import AtRest
from deploykit.media.source import Source
from deploykit.results import Result

log = logging.getLogger(__name__)

_NEAR_CHANCE = 0.2  # of the way from guessing to being always right

Ranking = tuple[int, ...]
"""An input's five best classes, best first. Empty if it could not be read."""


@dataclass(frozen=True)
class Evaluation:
    """A failed file counts as wrong."""

    count: int
    failed: int
    top1: float
    top5: float


def rank(
    predict_many: Callable[[Iterable[Source], int], Iterator[Result | InputError]], data: Dataset, precision: str
) -> list[Ranking]:
    rankings: list[Ranking] = []
    for outcome in track(predict_many(AtRest(data), 5), f"Evaluating {precision}", len(data)):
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


def is_near_chance(top1: float, class_count: int) -> bool:
    chance = 1 / class_count
    return top1 < chance + _NEAR_CHANCE * (1 - chance)


def warn_of_doubtful_labels(who: str, rankings: Sequence[Ranking], labels: Sequence[int], class_count: int) -> None:
    """A low top-1 is more often a mix-up than a bad model, and quantization keeps all of it."""
    top1 = score(rankings, labels).top1
    place_as_text = {number: place for place, number in enumerate(sorted(range(class_count), key=str))}
    top1_as_text = score(rankings, [place_as_text[label] for label in labels]).top1
    if 1 - top1_as_text < (1 - top1) / 2:
        log.warning(
            "%s scores %.1f%%, but %.1f%% if the class order is that of the numbers sorted as text (0, 1, 10, 11, 2, "
            "...), as ImageFolder sorts them. Export it with --labels in that order, or with these folders as --val.",
            *(who, 100 * top1, 100 * top1_as_text),
        )
    elif is_near_chance(top1, class_count):
        log.warning(
            "%s scores %.1f%% on these %d inputs, which is near chance (%.1f%%). The likely causes are the class "
            "order (--labels), the preprocessing (--mean, --std, --resize; check it with --transform) and the weights.",
            *(who, 100 * top1, len(labels), 100 / class_count),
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

"""A vector for each input, to search or compare with. Two vectors are alike if their cosine is high."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from deploykit.common.core.outputs import EMBEDDING, OutputSpec
from deploykit.common.tasks.base import Decisions, Metrics, Scorecard, Shown, Task, positions_by_label
from deploykit.common.tasks.comparisons import Agreement, Comparison, ExpectedLoss, RightAnswers
from deploykit.common.tasks.scores import NEAR_CHANCE
from deploykit.results import Result

Vector: TypeAlias = NDArray[np.float32]

_SAME_COSINE = 0.98
_QUERIES_AT_ONCE = 512


class Embedding(Task):
    """An answer is the network's own vector. A decision is that vector at a length of 1."""

    name = "embedding"
    main_metric = "recall_at_1"
    label_kind = "identity"
    vector_key = EMBEDDING

    @property
    def outputs(self) -> tuple[OutputSpec, ...]:
        return (OutputSpec(name=EMBEDDING, shape=(self.meaning.width,)),)

    def show(self, answers: Sequence[Vector], topk: int) -> list[Shown]:
        return [Shown(embedding=tuple(answer.tolist())) for answer in answers]

    def text_lines(self, result: Result) -> Iterator[str]:
        first = " ".join(f"{value:.4f}" for value in (result.embedding or ())[:6])
        yield f"{self.meaning.width} values: {first} ... (--format jsonl gives them all)"

    @property
    def csv_columns(self) -> list[str]:
        return [f"v{index}" for index in range(self.meaning.width)]

    def csv_rows(self, result: Result) -> list[list[object]]:
        return [[f"{value:.8g}" for value in result.embedding or ()]]

    def decide(self, answers: Sequence[Vector]) -> list[Vector]:
        vectors = np.array(answers)
        return list(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-20))

    def agree(self, first: Vector, second: Vector) -> bool:
        return _cosine(first, second) >= _SAME_COSINE

    def metrics(self, decisions: Decisions, labels: Sequence[int]) -> Metrics:
        found = self._neighbour_hits(decisions, labels)
        return {"recall_at_1": sum(found.values()) / len(found)} if found else {}

    def by_class(self, decisions: Decisions, labels: Sequence[int]) -> dict[int, Scorecard]:
        found, evaluations = self._neighbour_hits(decisions, labels), {}
        for label, positions in positions_by_label(labels).items():
            if len(positions) > 1:
                recall = sum(found[position] for position in positions) / len(positions)
                evaluations[label] = Scorecard.of(decisions, positions, {"recall_at_1": recall})
        return evaluations

    def compare_on_labels(
        self, ours: Decisions, theirs: Decisions, labels: Sequence[int], their_task: Task
    ) -> list[Comparison]:
        """Compares recall@1 and the cosine, since new vectors are often searched among the float model's."""
        our_right, their_right = ([*self._neighbour_hits(each, labels).values()] for each in (ours, theirs))
        if not any(their_right):
            return []
        recall = RightAnswers("recall@1", our_right, their_right)
        if their_task.meaning.width != self.meaning.width:
            return [recall]
        return [recall, *self.compare_without_labels(ours, theirs)]

    def compare_without_labels(self, ours: Decisions, theirs: Decisions) -> list[Agreement]:
        pairs = [(own, other) for own, other in zip(ours, theirs, strict=True) if other is not None]
        return [Agreement("cosine", [0 if own is None else _cosine(own, other) for own, other in pairs], "cosine")]

    def is_near_chance(self, metrics: Metrics, labels: Sequence[int]) -> bool:
        if "recall_at_1" not in metrics:
            return False
        chance = sum(size * (size - 1) for size in Counter(labels).values()) / (len(labels) * (len(labels) - 1))
        return metrics["recall_at_1"] < chance + NEAR_CHANCE / 2 * (1 - chance)

    def expected_loss(self, ours: Sequence[Vector], theirs: Sequence[Vector]) -> ExpectedLoss:
        """Estimates the loss from the cosine. The gate's usual one, 0.98, stands for a loss of 1%."""
        return ExpectedLoss.of("recall@1", [(1 - _cosine(*pair)) / 2 for pair in zip(ours, theirs, strict=True)])

    def describe(self, decision: Vector, reference: Vector) -> str:
        return f"cosine {_cosine(decision, reference):.3f}"

    def _neighbour_hits(self, decisions: Decisions, labels: Sequence[int]) -> dict[int, bool]:
        """Tells, at the position of each input whose label occurs again, whether its nearest neighbour has it."""
        nearest, sizes = _nearest_neighbours(decisions), Counter(labels)
        return {
            position: position in nearest and labels[nearest[position]] == label
            for position, label in enumerate(labels)
            if sizes[label] > 1
        }


def _nearest_neighbours(decisions: Decisions) -> dict[int, int]:
    """Maps the position of each input that has a vector to that of the other input with the highest cosine."""
    answered = np.array([position for position, decision in enumerate(decisions) if decision is not None], int)
    if len(answered) < 2:
        return {}
    vectors = np.array([decisions[position] for position in answered])
    nearest: dict[int, int] = {}
    for start in range(0, len(answered), _QUERIES_AT_ONCE):
        queries = slice(start, start + _QUERIES_AT_ONCE)
        cosines = vectors[queries] @ vectors.T
        np.fill_diagonal(cosines[:, start:], -np.inf)
        nearest.update(zip(answered[queries].tolist(), answered[cosines.argmax(axis=1)].tolist(), strict=True))
    return nearest


def _cosine(first: Vector, second: Vector) -> float:
    """Returns the cosine of two unit vectors. Two vectors of zeros count as the same."""
    if not first.any() and not second.any():
        return 1
    return min(1, float(first @ second))

"""The one evaluator, and the one notion of agreement. Training, the stage checks, the gate and repair all use them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from deploykit.common.core.geometry import Framing
from deploykit.common.core.outputs import Outputs, finite_rows, rows_of
from deploykit.common.tasks.base import Answer, Decision, Decisions, Label, Scorecard, Task, title_of
from deploykit.common.tasks.comparisons import ExpectedLoss


def evaluate(task: Task, decisions: Decisions, labels: Sequence[Label]) -> Scorecard:
    return Scorecard.of(decisions, range(len(decisions)), task.metrics(decisions, labels))


def answer_each(
    task: Task, outputs: Outputs, rows_per_input: Sequence[int] | None = None, framings: Sequence[Framing] = ()
) -> Iterator[Answer | None]:
    """Yields the answer for each input of a batch, or None where its outputs are not finite.

    By default each input fills one row. Boxes and masks need `framings`, one for each row, to be compared with labels.
    """
    is_finite = finite_rows(outputs)
    start = 0
    for count in rows_per_input or [1] * len(is_finite):
        stop = start + count
        if is_finite[start:stop].all():
            yield task.merge(task.answers(rows_of(outputs, start, stop)), framings[start:stop])
        else:
            yield None
        start = stop


def decide_each(
    task: Task, outputs: Outputs, rows_per_input: Sequence[int] | None = None, framings: Sequence[Framing] = ()
) -> list[Decision | None]:
    """Returns what evaluation keeps of each answer of `answer_each`."""
    answers = answer_each(task, outputs, rows_per_input, framings)
    return [None if answer is None else task.decide([answer])[0] for answer in answers]


def agreements(task: Task, decisions: Decisions, reference: Decisions) -> list[bool]:
    """Tells for each input that the reference answers whether the other model agrees. No answer is disagreeing."""
    pairs = zip(decisions, reference, strict=True)
    return [ours is not None and task.agree(ours, theirs) for ours, theirs in pairs if theirs is not None]


def agreement(task: Task, outputs: Outputs, reference: Outputs) -> float:
    """Returns the fraction of a batch's rows on which two models agree."""
    agreed = agreements(task, decide_each(task, outputs), decide_each(task, reference))
    return sum(agreed) / max(1, len(agreed))


def expected_loss(task: Task, decisions: Decisions, reference: Decisions) -> ExpectedLoss:
    """Estimates the loss on the inputs that the reference answers. One that the other model fails on is lost."""
    pairs = [(ours, theirs) for ours, theirs in zip(decisions, reference, strict=True) if theirs is not None]
    answered = [pair for pair in pairs if pair[0] is not None]
    if not answered:
        return ExpectedLoss.of(title_of(task.main_metric), [1])
    found = task.expected_loss(*zip(*answered, strict=True))
    failed = 1 - len(answered) / len(pairs)
    return replace(found, losses=failed + (1 - failed) * found.losses)

"""From a batch of pixels to an answer for each of its rows."""

from typing import NamedTuple

from deploykit.common.core.inputs import InputBatch, on_host
from deploykit.common.core.outputs import NOVELTY, finite_rows
from deploykit.common.tasks.base import Answer, Task
from deploykit.common.tasks.condensed import condensed_answers
from deploykit.runtime.engines.base import Runtime


class Row(NamedTuple):
    answer: Answer | None
    """None if the outputs are not finite."""
    novelty: float = 0


def row_answers(task: Task, engine: Runtime, pixels: InputBatch, condenses: bool = False) -> list[Row]:
    """A row that its condensed outputs do not settle runs again."""
    if condenses:
        rows = list(map(Row, condensed_answers(task, engine.run(pixels, condensed=True))))
        unsettled = [at for at, row in enumerate(rows) if row.answer is None]
        if unsettled:
            for at, row in zip(unsettled, row_answers(task, engine, on_host(pixels)[unsettled]), strict=True):
                rows[at] = row
        return rows
    outputs = engine.run(pixels)
    is_finite = finite_rows(outputs)
    if not is_finite.all():
        outputs = {name: values[is_finite] for name, values in outputs.items()}
    novelties = [outputs.pop(NOVELTY)[:, 0].tolist()] if NOVELTY in outputs else []
    finite = map(Row, task.answers(outputs), *novelties)
    return [next(finite) if each else Row(None) for each in is_finite]

"""From a batch of pixels to an answer for each of its rows."""

from deploykit.common.core.inputs import InputBatch, on_host
from deploykit.common.core.outputs import finite_rows
from deploykit.common.tasks.base import Answer, Task
from deploykit.common.tasks.condensed import condensed_answers
from deploykit.runtime.engines.base import Runtime


def row_answers(task: Task, engine: Runtime, pixels: InputBatch, condenses: bool = False) -> list[Answer | None]:
    """Gives None for a row whose outputs are not finite. One that its condensed outputs do not settle runs again."""
    if condenses:
        answers = condensed_answers(task, engine.run(pixels, condensed=True))
        unsettled = [row for row, answer in enumerate(answers) if answer is None]
        if unsettled:
            for row, answer in zip(unsettled, row_answers(task, engine, on_host(pixels)[unsettled]), strict=True):
                answers[row] = answer
        return answers
    outputs = engine.run(pixels)
    is_finite = finite_rows(outputs)
    if is_finite.all():
        return list(task.answers(outputs))
    finite = iter(task.answers({name: values[is_finite] for name, values in outputs.items()}))
    return [next(finite) if each else None for each in is_finite]

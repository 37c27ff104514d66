"""A graph for a GPU may also give a detector's or a segmenter's outputs in a small form, to spare the host.

Those are the best candidates, or the class of each cell with the logits along the borders. They give the results that
the whole outputs give, unless `left_out` says otherwise. `compiler/objectives/condensing.py` computes them.
"""

from deploykit.common.core.outputs import BOXES, LOGITS, Outputs, rows_of
from deploykit.common.tasks.base import Answer, Task
from deploykit.common.tasks.masks import Borders
from deploykit.common.tasks.thresholds import USUAL_THRESHOLD

LEFT_OUT = "left_out"
"""No candidate that was left out has a higher score. It is 1 or more if a border was, or if an output is not finite."""
OF_A_DETECTOR = (LEFT_OUT, "best_logits", "best_boxes")
OF_A_SEGMENTER = (LEFT_OUT, "winners", "border_cells", "border_logits")

_MARGIN = 0.999  # the GPU rounds a score otherwise than the host


def condensed_answers(task: Task, outputs: Outputs) -> list[Answer | None]:
    """Returns each row's answer, or None if it needs the whole outputs. A detector's may lack the weaker boxes."""
    limit = _MARGIN * (USUAL_THRESHOLD if task.threshold is None else task.threshold)
    rows = enumerate(outputs[LEFT_OUT][:, 0])
    return [_answer(task, rows_of(outputs, row, row + 1)) if left_out < limit else None for row, left_out in rows]


def _answer(task: Task, row: Outputs) -> Answer:
    _, *parts = row.values()
    if tuple(row) == OF_A_SEGMENTER:
        return Borders(*(part[0] for part in parts))
    return task.answers(dict(zip((LOGITS, BOXES), parts, strict=True)))[0]

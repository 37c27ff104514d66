"""The report's pictures: a few inputs of the gate, with what the float model and the engine found in them."""

import base64
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from PIL import Image

from deploykit.common.tasks.base import Decision, Task
from deploykit.common.tasks.drawing import Canvas
from deploykit.compiler.export.draft import Draft
from deploykit.results import Result

_INPUTS = 4
_LONGEST_SIDE = 500


class PicturePair(NamedTuple):
    """Two JPEGs in base64."""

    position: int
    of_float: str
    of_engine: str


def picture_pairs(draft: Draft) -> list[PicturePair]:
    return list(islice(_pairs(draft), _INPUTS)) if draft.model.task.draws else []


def _pairs(draft: Draft) -> Iterator[PicturePair]:
    """Inputs whose answer changed come first."""
    data, measured, task = draft.inputs.verdict, draft.measured, draft.model.task
    if data is None or measured is None:
        return
    both = enumerate(zip(measured.reference.decisions, measured.engine.decisions, strict=True))
    answered = [(at, theirs, ours) for at, (theirs, ours) in both if theirs is not None and ours is not None]
    for position, theirs, ours in sorted(answered, key=lambda each: task.agree(each[1], each[2])):
        if picture := draft.model.reader.frontend.still(data[position], None):
            image = picture.as_shown()
            yield PicturePair(position, _encoded(task, image, theirs), _encoded(task, image, ours))


def _encoded(task: Task, image: Image.Image, decision: Decision) -> str:
    canvas = Canvas(image, _LONGEST_SIDE)
    task.draw(canvas, Result("", **task.picture_of(decision)._asdict()), position=0)
    return base64.b64encode(canvas.as_jpeg(quality=80)).decode()

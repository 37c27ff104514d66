"""The report's pictures: a few inputs of the gate, with the boxes or masks of the float model and of the engine."""

import base64
import io
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from PIL import Image

from deploykit.common.tasks.base import Shown
from deploykit.compiler.export.draft import Draft
from deploykit.runtime.media.drawing import drawn

_INPUTS = 4
_LONGEST_SIDE = 500


class PicturePair(NamedTuple):
    """Two JPEGs in base64."""

    position: int
    of_float: str
    of_engine: str


def picture_pairs(draft: Draft) -> list[PicturePair]:
    return list(islice(_pairs(draft), _INPUTS)) if draft.model.task.meaning.locates else []


def _pairs(draft: Draft) -> Iterator[PicturePair]:
    """Inputs whose answer changed come first."""
    data, measured, task = draft.inputs.verdict, draft.measured, draft.model.task
    if data is None or measured is None:
        return
    both = enumerate(zip(measured.reference.judged.decisions, measured.engine.decisions, strict=True))
    answered = [(position, theirs, ours) for position, (theirs, ours) in both if theirs and ours]
    for position, theirs, ours in sorted(answered, key=lambda each: task.agree(each[1], each[2])):
        picture = draft.model.reader.frontend.still(data[position], None)
        of_float, of_engine = task.picture_of(theirs), task.picture_of(ours)
        if picture and of_float and of_engine:
            image = picture.as_shown()
            yield PicturePair(position, _encoded(image, of_float), _encoded(image, of_engine))


def _encoded(image: Image.Image, shown: Shown) -> str:
    buffer = io.BytesIO()
    drawn(image, shown.predictions, shown.mask, _LONGEST_SIDE).save(buffer, "JPEG", quality=80)
    return base64.b64encode(buffer.getvalue()).decode()

"""What the user's model answers for the inputs that a candidate learns from."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deploykit.common.core.inputs import Pixels
from deploykit.common.datasets.dataset import Dataset
from deploykit.compiler.meaning.prepared import PreparedModel
from deploykit.compiler.meaning.reader import Reader
from deploykit.runtime.engines.base import Runtime
from deploykit.runtime.media.resize import Picture


class View(NamedTuple):
    """A way to look at one of the teacher's inputs. A crop does not change the teacher's answer."""

    position: int
    mirrored: bool = False
    crop: tuple[float, ...] | None = None
    """The top, the left, the height and the width, as fractions."""

    def of(self, picture: Picture) -> Picture:
        if not self.mirrored and self.crop is None:
            return picture
        crop = self.crop or (0, 0, 1, 1)
        top, left, rows, columns = np.multiply(crop, picture.rgb.shape[:2] * 2).astype(int)
        rgb = picture.rgb[top : top + max(1, rows), left : left + max(1, columns)]
        size = math.ceil(crop[2] * picture.height), math.ceil(crop[3] * picture.width)
        return Picture(np.ascontiguousarray(rgb[:, ::-1] if self.mirrored else rgb), *size)


@dataclass
class Teacher:
    """The user's model on its fastest engine. It sees each input, and its mirror image, at most once."""

    model: PreparedModel
    engine: Runtime
    data: Dataset
    _answers: dict[View, Tensor | None] = field(default_factory=dict)

    def lessons(self, reader: Reader, views: Sequence[View], batch_size: int) -> Iterator[tuple[list[Pixels], Tensor]]:
        """Yields batches of rows from this reader, with the teacher's logits or values. Bad inputs are left out."""
        for start in range(0, len(views), batch_size):
            batch = views[start : start + batch_size]
            self._answer({view._replace(crop=None) for view in batch} - self._answers.keys())
            pairs = [(self._draw(reader, view), self._answers[view._replace(crop=None)]) for view in batch]
            if usable := [(row, answer) for row, answer in pairs if row is not None and answer is not None]:
                yield [row for row, _ in usable], torch.stack([answer for _, answer in usable])

    def _answer(self, views: Collection[View]) -> None:
        self._answers |= dict.fromkeys(views)
        if rows := {view: row for view in views if (row := self._draw(self.model.reader, view)) is not None}:
            outputs = self.engine.run(np.stack(list(rows.values())))
            values = self.model.objective.to_linear({name: torch.tensor(each) for name, each in outputs.items()})
            self._answers |= {view: each for view, each in zip(rows, values, strict=True) if each.isfinite().all()}

    def _draw(self, reader: Reader, view: View) -> Pixels | None:
        """Of a video, every reader draws the same frames."""
        return reader.draw(self.data[view.position], seed=view.position, whole=False, view=view.of)

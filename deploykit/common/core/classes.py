"""The names of a model's classes."""

from typing import Self

from deploykit.common.core.schema import Spec

BACKGROUND = "__background__"
"""The label of class 0 in a detector that, like torchvision's, keeps that class for "no object"."""


class Classes(Spec):
    """The label of each output, and other names (WordNet ids, synonyms) by which data may refer to it."""

    labels: tuple[str, ...]
    """Empty for a model that gives embeddings."""
    aliases: tuple[tuple[str, ...], ...] = ()
    reduce_labels: bool | None = None
    """Whether a mask writes class k as k + 1, and void as 0. None leaves it to the masks."""

    @classmethod
    def numbered(cls, count: int) -> Self:
        return cls(labels=tuple(str(index) for index in range(count)))

    @property
    def named(self) -> bool:
        """Whether the labels are real names, and not just the numbers of the outputs."""
        return self.labels != self.numbered(len(self.labels)).labels

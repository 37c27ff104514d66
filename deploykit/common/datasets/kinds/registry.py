"""The kinds of label, by the name that a task gives as its `label_kind`."""

from deploykit.common.datasets.kinds import boxes, classes, masks, numbers, tags
from deploykit.common.datasets.kinds.base import LabelKind

LABEL_KINDS: dict[str, LabelKind] = {
    "class": classes.OneClass(),
    "identity": classes.Identity(),
    "tags": tags.Tags(),
    "boxes": boxes.Boxes(),
    "mask": masks.Masks(),
    "numbers": numbers.Numbers(),
}

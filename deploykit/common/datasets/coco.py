"""Reads COCO's JSON: its images, and the categories or the boxes that are annotated in each."""

import logging
import os
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Any

from deploykit.common.core.annotations import TrueBoxes
from deploykit.common.core.classes import Classes
from deploykit.common.core.geometry import ImageSize
from deploykit.common.datasets.boxes import WrittenBox, WrittenImage, is_set, true_boxes, upright_box
from deploykit.common.datasets.labels import WHOLE_NUMBER, category_indices
from deploykit.common.datasets.listed_files import dataset_folder, find_files
from deploykit.common.datasets.text_rows import parse_json
from deploykit.common.host.textfiles import read_text
from deploykit.errors import UsageError, quoted

log = logging.getLogger(__name__)


def is_coco(path: Path) -> bool:
    return path.suffix.lower() == ".json"


class Coco:
    """A COCO file. Each part is checked only when it is asked for, so files can be listed without labels."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._content = parse_json(read_text(path, max_megabytes=1000), path)
        self.has_annotations = isinstance(self._content, dict) and "annotations" in self._content

    @cached_property
    def files(self) -> list[Path]:
        """The file of each image. One that is missing is kept, so that it counts as failed."""
        names = self._texts("images", "file_name")
        files = find_files(names, self.path)
        if names and not any(map(os.path.isfile, files)):
            raise UsageError(
                f"Cannot find the images of {self.path}, such as {quoted(names[0])}; put them anywhere in "
                f"{dataset_folder(self.path).resolve()}, or correct `file_name`."
            )
        return files

    @cached_property
    def categories(self) -> dict[int, str]:
        """The name of each category, in the order of their ids."""
        categories = dict(zip(self._unique_ids("categories"), self._texts("categories", "name"), strict=True))
        if key := next((key for key in categories if not isinstance(key, int)), None):
            raise UsageError(f"{self.path}: the category {quoted(categories[key])} has the id {key}; use a number.")
        return dict(sorted(categories.items()))

    @cached_property
    def annotations(self) -> list[dict[int, int]]:
        """For each image, the category of each of its annotations, by that one's place in the file."""
        found: dict[object, dict[int, int]] = {key: {} for key in self._unique_ids("images")}
        pairs = zip(self._ids("annotations", "image_id"), self._ids("annotations", "category_id"), strict=True)
        for position, (image, category) in enumerate(pairs):
            where = f"{self.path}, annotations[{position}]"
            if image not in found:
                raise UsageError(f"{where}: no image has the id {quoted(image)}; add it, or remove the annotation.")
            if category not in self.categories:
                raise UsageError(f"{where}: no category has the id {quoted(category)}; add it to `categories`.")
            found[image][position] = category
        return list(found.values())

    def boxes(self, classes: Classes) -> list[TrueBoxes]:
        """Returns the objects in each image."""
        indices, images = self.class_indices(classes), []
        for at, (file, own) in enumerate(zip(self.files, self.annotations, strict=True)):
            boxes = [self._box(position, indices[key]) for position, key in own.items() if key in indices]
            size = _size_of(self._content["images"][at])
            images.append(WrittenImage(file, f"{self.path}, images[{at}]", size, boxes))
        return true_boxes(images)

    def class_indices(self, classes: Classes) -> dict[int, int]:
        """Maps category ids to class indices."""
        used = {key for own in self.annotations for key in own.values()}
        return category_indices(self.categories, used, classes, self.path)

    def _texts(self, section: str, field: str) -> list[str]:
        entries = self._content.get(section) if isinstance(self._content, dict) else None
        if not isinstance(entries, list):
            raise UsageError(
                f"{self.path} has no list named `{section}`; give a COCO file with `images`, `annotations` and "
                "`categories`."
            )
        for position, entry in enumerate(entries):
            value = entry.get(field) if isinstance(entry, dict) else None
            if not isinstance(value, str | int | float) or value == "":
                raise UsageError(f"{self.path}, {section}[{position}]: `{field}` is missing; give a text or a number.")
        return [str(entry[field]).strip() for entry in entries]

    def _ids(self, section: str, field: str) -> list[Any]:
        """Reads ids, which are numbers or texts, so that 7, 7.0 and "7" are the same."""
        texts = self._texts(section, field)
        return [int(number[1]) if (number := WHOLE_NUMBER.fullmatch(text)) else text for text in texts]

    def _unique_ids(self, section: str) -> list[Any]:
        ids = self._ids(section, "id")
        if repeated := [key for key, count in Counter(ids).items() if count > 1]:
            raise UsageError(f"{self.path}, {section}: the id {repeated[0]} is repeated; give each its own.")
        return ids

    def _box(self, position: int, class_index: int) -> WrittenBox:
        annotation, where = self._content["annotations"][position], f"{self.path}, annotations[{position}]"
        bbox = annotation.get("bbox")
        try:
            x, y, width, height = map(float, bbox if isinstance(bbox, list) else ())
        except (TypeError, ValueError, OverflowError):
            raise UsageError(f"{where}: `bbox` is {quoted(bbox)}; give four numbers: x, y, width and height.") from None
        attributes = annotation.get("attributes")  # CVAT's
        fields = annotation | attributes if isinstance(attributes, dict) else annotation
        corners = upright_box((x, y, x + width, y + height), fields.get("rotation"), where)
        is_difficult = is_set(fields.get("ignore")) or is_set(fields.get("difficult"))
        return WrittenBox(where, corners, class_index, is_set(fields.get("iscrowd")), is_difficult)


def _size_of(image: dict[str, Any]) -> ImageSize | None:
    height, width = (WHOLE_NUMBER.fullmatch(str(image.get(side) or "")) for side in ("height", "width"))
    return (int(height[1]), int(width[1])) if height and width else None

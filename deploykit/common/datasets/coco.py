"""Reads COCO's JSON: its images, and the categories or the boxes that are annotated in each."""

import json
import logging
import os
from pathlib import Path
from typing import Any

from deploykit.common.core.annotations import TrueBoxes
from deploykit.common.core.classes import BACKGROUND, Classes
from deploykit.common.core.geometry import ImageSize
from deploykit.common.datasets.boxes import WrittenBox, WrittenImage, is_set, true_boxes, upright_box
from deploykit.common.datasets.labels import WHOLE_NUMBER, ClassIndex
from deploykit.common.datasets.listed_files import dataset_folder, find_files
from deploykit.common.host.textfiles import read_text
from deploykit.errors import UsageError, join_first, quoted

log = logging.getLogger(__name__)

_LARGEST_MEGABYTES = 1000


def is_coco(path: Path) -> bool:
    return path.suffix.lower() == ".json"


class Coco:
    """A COCO file. Each part is checked only when it is asked for, so files can be listed without labels."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._content = json.loads(read_text(path, _LARGEST_MEGABYTES))
        except json.JSONDecodeError as error:
            raise UsageError(f"{path}, line {error.lineno}: this is not valid JSON ({error.msg}).") from error
        except (RecursionError, ValueError) as error:
            raise UsageError(f"{path} is nested too deeply, or holds an endless number; give a COCO file.") from error

    def files(self) -> list[Path]:
        """Returns the file of each image. One that is missing is kept, so that it counts as failed."""
        names = self._texts("images", "file_name")
        files = find_files(names, self._path)
        if names and not any(map(os.path.isfile, files)):
            raise UsageError(
                f"Cannot find the images of {self._path}, such as {quoted(names[0])}; put them anywhere in "
                f"{dataset_folder(self._path).resolve()}, or correct `file_name`."
            )
        return files

    def categories(self) -> dict[int, str]:
        """Maps each category's id to its name, in the order of the ids."""
        names = self._texts("categories", "name")
        categories = {}
        for key, name in zip(self._unique_ids("categories"), names, strict=True):
            if not isinstance(key, int):
                raise UsageError(f"{self._path}: the category {quoted(name)} has the id {quoted(key)}; use a number.")
            categories[key] = name
        return dict(sorted(categories.items()))

    def annotated(self) -> list[set[int]] | None:
        """Returns the category ids in each image, or None for a file without annotations, as a test set has."""
        found: dict[int | str, set[int]] = {key: set() for key in self._unique_ids("images")}
        if "annotations" not in self._content:
            return None
        categories = self.categories()
        pairs = zip(self._ids("annotations", "image_id"), self._ids("annotations", "category_id"), strict=True)
        for position, (image, category) in enumerate(pairs):
            where = f"{self._path}, annotations[{position}]"
            if image not in found:
                raise UsageError(f"{where}: no image has the id {quoted(image)}; add it, or remove the annotation.")
            if not isinstance(category, int) or category not in categories:
                raise UsageError(f"{where}: no category has the id {quoted(category)}; add it to `categories`.")
            found[image].add(category)
        return list(found.values())

    def tags(self, classes: Classes) -> list[frozenset[int]] | None:
        """Returns the class indices in each image, or None for a file without annotations."""
        annotated = self.annotated()
        if annotated is None:
            return None
        indices = self._class_indices(classes, set().union(*annotated))
        return [frozenset(indices[key] for key in keys if key in indices) for keys in annotated]

    def boxes(self, classes: Classes) -> list[TrueBoxes] | None:
        """Returns the objects in each image, or None for a file without annotations."""
        annotated = self.annotated()
        if annotated is None:
            return None
        indices = self._class_indices(classes, set().union(*annotated))
        boxes: dict[int | str, list[WrittenBox]] = {key: [] for key in self._ids("images", "id")}
        keys = zip(self._ids("annotations", "image_id"), self._ids("annotations", "category_id"), strict=True)
        for position, (entry, (image, category)) in enumerate(zip(self._content["annotations"], keys, strict=True)):
            if isinstance(category, int) and category in indices:
                boxes[image].append(_box_of(entry, f"{self._path}, annotations[{position}]", indices[category]))
        rows = enumerate(zip(self.files(), self._content["images"], boxes.values(), strict=True))
        return true_boxes(
            [WrittenImage(file, f"{self._path}, images[{at}]", _size_of(entry), own) for at, (file, entry, own) in rows]
        )

    def _class_indices(self, classes: Classes, used: set[int]) -> dict[int, int]:
        """Maps category ids to class indices: by name, or else by sorted id if no name speaks against it."""
        categories = self.categories()
        count = len(classes.labels)
        first = 1 if classes.labels[0] == BACKGROUND and len(categories) < count else 0
        by_order = {key: position for position, key in enumerate(categories, first)}
        count -= first
        if tuple(categories.values()) == classes.labels[first:]:
            return by_order
        index = ClassIndex(classes)
        where = f"{self._path}, categories"
        by_name = {key: index.by_name(name, where) for key, name in categories.items() if index.matches(name)}
        unknown = [name for key, name in categories.items() if key in used and key not in by_name]
        if len(set(by_name.values())) == count or (classes.named and by_name and not unknown):
            if unknown:
                log.warning("%s: ignored the categories that the model lacks (%s).", self._path, join_first(unknown))
            return by_name
        if len(categories) == count and (not classes.named or by_name.items() <= by_order.items()):
            log.warning("The categories of %s are not named like the labels, so their ids give the order.", self._path)
            return by_order
        raise UsageError(
            f"{self._path} has {len(categories)} categories, of which {join_first(unknown or categories.values())} "
            f"match none of the model's {count} labels ({join_first(classes.labels)}); "
            "give the categories the labels' names."
        )

    def _values(self, section: str, field: str) -> list[Any]:
        entries = self._content.get(section) if isinstance(self._content, dict) else None
        if not isinstance(entries, list):
            raise UsageError(
                f"{self._path} has no list named `{section}`; give a COCO file with `images`, `annotations` and "
                "`categories`."
            )
        for position, entry in enumerate(entries):
            value = entry.get(field) if isinstance(entry, dict) else None
            if not isinstance(value, str | int | float) or value == "":
                raise UsageError(f"{self._path}, {section}[{position}]: `{field}` is missing; give a text or a number.")
        return [entry[field] for entry in entries]

    def _texts(self, section: str, field: str) -> list[str]:
        return [str(value).strip() for value in self._values(section, field)]

    def _ids(self, section: str, field: str) -> list[int | str]:
        """Reads ids so that 7, 7.0 and "7" are the same."""
        ids: list[int | str] = []
        for text in self._texts(section, field):
            number = WHOLE_NUMBER.fullmatch(text)
            ids.append(int(number[1]) if number else text)
        return ids

    def _unique_ids(self, section: str) -> list[int | str]:
        ids = self._ids(section, "id")
        seen = set()
        for position, key in enumerate(ids):
            if key in seen:
                raise UsageError(f"{self._path}, {section}[{position}]: the id {key} is repeated; give each its own.")
            seen.add(key)
        return ids


def _box_of(annotation: dict[str, Any], where: str, class_index: int) -> WrittenBox:
    written = annotation.get("bbox")
    try:
        x, y, width, height = map(float, written if isinstance(written, list) else ())
    except (TypeError, ValueError, OverflowError):
        raise UsageError(f"{where}: `bbox` is {quoted(written)}; give four numbers: x, y, width and height.") from None
    attributes = annotation.get("attributes")  # CVAT's
    fields = annotation | attributes if isinstance(attributes, dict) else annotation
    corners = upright_box((x, y, x + width, y + height), fields.get("rotation"), where)
    is_difficult = is_set(fields.get("ignore")) or is_set(fields.get("difficult"))
    return WrittenBox(where, corners, class_index, is_set(fields.get("iscrowd")), is_difficult)


def _size_of(image: dict[str, Any]) -> ImageSize | None:
    height, width = (WHOLE_NUMBER.fullmatch(str(image.get(side) or "")) for side in ("height", "width"))
    return (int(height[1]), int(width[1])) if height and width else None

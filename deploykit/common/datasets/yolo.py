"""Reads YOLO's labels: a `data.yaml` with the names and the splits, and a text file of boxes for each image."""

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from deploykit.common.core.annotations import TrueBoxes
from deploykit.common.core.classes import BACKGROUND, Classes
from deploykit.common.datasets.boxes import WrittenBox, WrittenImage, true_boxes
from deploykit.common.datasets.folders import photos_under
from deploykit.common.datasets.image_sizes import upright_size_of
from deploykit.common.datasets.labels import category_indices
from deploykit.common.datasets.tables import read_table
from deploykit.common.datasets.text_rows import is_comment, read_lines
from deploykit.common.host.libraries import import_library
from deploykit.common.host.textfiles import read_text
from deploykit.errors import UsageError, first_line, join_first, quoted

log = logging.getLogger(__name__)

_YAML_AND_SPLIT = re.compile(r"(.*\.ya?ml)(?::(\w+))?", re.IGNORECASE)
_LARGEST_FRACTION = 1.5  # a box may reach beyond its image


class DataYaml:
    """A dataset's description. All its values are read as text, so that a class may be called `no` or `007`."""

    def __init__(self, path: Path) -> None:
        yaml = import_library("yaml", "pip install pyyaml")
        try:
            content = yaml.load(read_text(path, max_megabytes=1), yaml.BaseLoader)
        except (yaml.YAMLError, RecursionError) as error:
            raise UsageError(f"{path} is not valid YAML ({' '.join(str(error).split())}).") from error
        self.path = path
        self.fields: dict[str, Any] = content if isinstance(content, dict) else {}
        names = self.fields.get("names")
        pairs = names.items() if isinstance(names, dict) else enumerate(names if isinstance(names, list) else ())
        numbered = {str(key): name for key, name in pairs}
        if not numbered or not all(key.isdecimal() and isinstance(name, str) for key, name in numbered.items()):
            raise UsageError(f"{path} needs `names`, as a list of the classes or with each after its number.")
        self.names = dict(sorted((int(key), name) for key, name in numbered.items()))

    def photos(self, split: str) -> list[Path]:
        """Lists the images of a split, which names one or several folders or lists."""
        entries = self.fields.get(split)
        if not entries:
            raise UsageError(f"{self.path} has no `{split}`; add it, or name another split, as in {self.path}:test.")
        places = [self._located(entry) for entry in (entries if isinstance(entries, list) else [entries])]
        log.info("The split `%s` of %s is %s.", split, self.path, join_first(places))
        each = (photos_under(place) if place.is_dir() else read_table(place, clips=False).files() for place in places)
        return list(dict.fromkeys(photo for photos in each for photo in photos))

    def _located(self, entry: object) -> Path:
        """Also tries the entry's end beside the file, since `path` is often stale and Roboflow adds a `../`."""
        root, written = (Path(str(each).replace("\\", "/")) for each in (self.fields.get("path", ""), entry))
        ends = [Path(*written.parts[start:]) for start in range(max(1, len(written.parts) - 1))]
        for place in (root / written, *ends):
            if os.path.exists(found := self.path.parent / place):  # noqa: PTH110
                return found
        raise UsageError(f"{self.path} names {quoted(entry)}, which does not exist; correct it or `path`.")


def yaml_and_split(path: Path, usual: str) -> tuple[DataYaml, str] | None:
    """Reads a DATA argument such as `data.yaml` or `data.yaml:test`. Returns None for any other."""
    match = _YAML_AND_SPLIT.fullmatch(str(path))
    return (DataYaml(Path(match[1])), match[2] or usual) if match else None


def nearest_yaml(folder: Path) -> DataYaml | None:
    """Finds the description in a folder, or as far above it as the dataset's root is from `images/val`."""
    folders = (folder, *Path(os.path.abspath(folder)).parents[:2])  # noqa: PTH100 - resolving would follow links
    files = (each / name for each in folders for name in ("data.yaml", "data.yml", "dataset.yaml"))
    return next((DataYaml(file) for file in files if file.is_file()), None)


def label_file(photo: Path) -> Path:
    """Returns where a photo's labels belong: with `labels` for the last `images` of its path, or else beside it."""
    before, images, after = os.path.abspath(photo).rpartition(f"{os.sep}images{os.sep}")  # noqa: PTH100
    return (Path(f"{before}{os.sep}labels", after) if images else photo).with_suffix(".txt")


def yolo_boxes(photos: Sequence[Path], described: DataYaml | None, classes: Classes) -> list[TrueBoxes] | None:
    """Reads each photo's boxes. One without a label file is background, unless none has any."""
    files = {photo: file for photo in photos if (file := label_file(photo)).is_file()}
    if not files:
        return None
    if count := len(photos) - len(files):
        level = logging.WARNING if count > len(files) else logging.INFO
        log.log(level, "%d of %d images have no label file, and count as background.", count, len(photos))
    rows = {photo: _rows(file) for photo, file in files.items()}
    every_row = {where: row for own in rows.values() for where, row in own.items()}
    has_keypoints = described is not None and "kpt_shape" in described.fields
    if not has_keypoints:
        _check_polygons(every_row, described)
    indices = _class_indices(every_row, described, classes)
    images = []
    for photo in photos:
        size, boxes = upright_size_of(photo), []
        if size is None and rows.get(photo):
            raise UsageError(f"The size of {photo}, which its boxes need, cannot be read; save it as JPEG or PNG.")
        for where, (number, *numbers) in rows.get(photo, {}).items():
            x0, y0, x1, y1 = _corners(numbers[:4] if has_keypoints else numbers, where)
            height, width = size or (0, 0)
            if number in indices:
                boxes.append(WrittenBox(where, (x0 * width, y0 * height, x1 * width, y1 * height), indices[number]))
        images.append(WrittenImage(photo, str(photo), size, boxes))
    return true_boxes(images)


def _rows(file: Path) -> dict[str, list[float]]:
    """Returns the numbers of each line by its place. Some tools write a decimal comma, and some repeat a line."""
    rows: dict[str, list[float]] = {}
    for line in read_lines(file):
        if not is_comment(line):
            where, words = f"{file}, line {line.number}", re.split(r"[,;]?\s+|;", line.text.strip(",;\t "))
            try:
                row = [float(word.replace(",", ".")) for word in (words if words[1:] else words[0].split(","))]
            except ValueError as error:
                raise UsageError(f"{where}: {first_line(error)}; write `class x y width height`.") from None
            if row not in rows.values():
                rows[where] = row
    return rows


def _check_polygons(rows: dict[str, list[float]], described: DataYaml | None) -> None:
    """Warns of rows that are taken as polygons, and refuses them if nothing shows that they hold no keypoints."""
    if where := next((where for where, row in rows.items() if len(row) > 6), None):
        remedy = "if it holds a pose's keypoints, give a data.yaml with `kpt_shape`"
        if described is None and len(set(map(len, rows.values()))) == 1:
            raise UsageError(f"{where} is more than a box; {remedy}, and for polygons or oriented boxes one without.")
        log.warning("%s is taken as a polygon or an oriented box, and the upright box around it; %s.", where, remedy)


def _class_indices(rows: dict[str, list[float]], described: DataYaml | None, classes: Classes) -> dict[Any, int]:
    names = described.names if described else dict(enumerate(name for name in classes.labels if name != BACKGROUND))
    for where, (number, *_) in rows.items():
        if number not in names:
            owner = described.path if described else "the model"
            raise UsageError(f"{where}: {owner} has no class {number:g}; its classes are {join_first(names)}.")
    if described is None:
        log.warning("There is no data.yaml with `names`, so the labels' numbers are taken as the model's classes.")
        return {number: len(classes.labels) - len(names) + number for number in names}
    return category_indices(names, {int(row[0]) for row in rows.values()}, classes, described.path)


def _corners(numbers: list[float], where: str) -> list[float]:
    """Turns a centre and a size, or the points of a polygon, into two corners."""
    if len(numbers) < 4 or len(numbers) % 2 or not all(abs(each) <= _LARGEST_FRACTION for each in numbers):
        raise UsageError(
            f"{where}: this is no box and no polygon; write `class x y width height` as fractions of the image, "
            "without a score or an angle. For a pose's keypoints, add `kpt_shape` to the data.yaml."
        )
    points = np.reshape(numbers, (-1, 2))
    if len(points) == 2:
        return [*(points[0] - points[1] / 2), *(points[0] + points[1] / 2)]
    return [*points.min(axis=0), *points.max(axis=0)]

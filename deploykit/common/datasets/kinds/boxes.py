"""Labels that are the boxes around an image's objects, from COCO's JSON, VOC's XML or YOLO's text files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deploykit.common.core.annotations import TrueBoxes
from deploykit.common.core.classes import Classes
from deploykit.common.core.geometry import Framing, areas
from deploykit.common.datasets.coco import Coco
from deploykit.common.datasets.folders import photos_under
from deploykit.common.datasets.kinds.base import FileForEachPhoto, LabelledFiles, Shape
from deploykit.common.datasets.listed_files import dataset_folder
from deploykit.common.datasets.pairing import Pairs, find_voc
from deploykit.common.datasets.tables import Table
from deploykit.common.datasets.voc import voc_boxes
from deploykit.common.datasets.yolo import DataYaml, label_file, nearest_yaml, yolo_boxes


class Boxes(FileForEachPhoto):
    """A label is a `TrueBoxes`. Training leaves its crowds out."""

    name = "boxes"
    file_name = "XML file"
    advice = "give a COCO JSON file, VOC's XML files with their images, or YOLO's data.yaml"
    shapes = ("boxes",)
    always_leaves_out = True

    def find(self, root: Path) -> Pairs:
        return find_voc(root)

    def from_files(self, files: Mapping[Path, Path], root: Path, classes: Classes) -> list[TrueBoxes]:
        return voc_boxes(files, classes)

    def from_coco(self, coco: Coco, classes: Classes) -> list[TrueBoxes]:
        return coco.boxes(classes)

    def from_yolo(self, photos: list[Path], described: DataYaml, classes: Classes) -> list[TrueBoxes] | None:
        return yolo_boxes(photos, described, classes)

    def read_folder(self, root: Path, classes: Classes | None, clips: bool) -> LabelledFiles:
        return self._read_yolo(photos_under(root), root, classes) or super().read_folder(root, classes, clips)

    def read_rows(self, table: Table, classes: Classes | None) -> LabelledFiles:
        photos = list(dict.fromkeys(table.files()))
        return self._read_yolo(photos, dataset_folder(table.path), classes) or super().read_rows(table, classes)

    def _read_yolo(self, photos: list[Path], root: Path, classes: Classes | None) -> LabelledFiles | None:
        """Reads the photos under an `images` that has a `labels` beside it, unless they have VOC's files too."""
        photos = [photo for photo in photos if label_file(photo).parent != photo.parent]
        if not (classes and any(label_file(photo).is_file() for photo in photos)) or self.find(root).files:
            return None
        return photos, yolo_boxes(photos, nearest_yaml(root), classes)

    def shapes_of(self, label: TrueBoxes) -> dict[Shape, NDArray[Any]]:
        return {"boxes": label.corners[~label.is_crowd]}

    def moved(self, label: TrueBoxes, shapes: dict[Shape, NDArray[Any]]) -> TrueBoxes:
        return TrueBoxes.of(shapes["boxes"].astype(np.float64), label.classes[~label.is_crowd])

    def targets(self, labels: Sequence[TrueBoxes], framings: Sequence[Framing]) -> NDArray[np.float32]:
        """Drops the boxes that a crop has left without area."""
        objects = []
        for label, framing in zip(labels, framings, strict=True):
            corners = framing.boxes_in_input(label.corners)
            objects.append(np.column_stack([corners, label.classes])[~label.is_crowd & (areas(corners) > 0)])
        return stack_objects(objects)


def stack_objects(objects: Sequence[NDArray[Any]]) -> NDArray[np.float32]:
    """Stacks each image's objects: x0, y0, x1 and y1 as fractions of the input, and the class. Rows of -1 fill up."""
    most = max(map(len, objects))
    return np.array([np.pad(own, ((0, most - len(own)), (0, 0)), constant_values=-1) for own in objects], np.float32)

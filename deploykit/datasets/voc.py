"""Reads Pascal VOC's XML: one file of boxes for each image."""

import logging
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from deploykit.core.annotations import TrueBoxes
from deploykit.core.classes import Classes
from deploykit.datasets.boxes import WrittenBox, WrittenImage, is_set, true_boxes, upright_box
from deploykit.datasets.folders import first_folder, photos_by_stem
from deploykit.datasets.labels import ClassIndex
from deploykit.errors import UsageError, quoted, some
from deploykit.host.textfiles import read_text

log = logging.getLogger(__name__)

_LARGEST_MEGABYTES = 100
_IMAGE_FOLDERS = ("JPEGImages", "images")
_XML_FOLDERS = ("Annotations", "annotations")
_SIDES = ("xmin", "ymin", "xmax", "ymax")


def voc_pairs(path: Path) -> list[tuple[Path, Path]] | None:
    """Lists each image with its XML file, or returns None if `path` is no VOC data.

    `path` is a list of names under `ImageSets`, a folder with `JPEGImages` and `Annotations`, or a folder in which
    each XML file lies beside its image. Images go by the names of their XML files, since `<filename>` is often stale.
    """
    root, names = path, None
    if path.is_file():
        root = next((folder.parent for folder in path.absolute().parents if folder.name == "ImageSets"), path)
        if root == path:
            return None
        names = [line.strip() for line in read_text(path, _LARGEST_MEGABYTES).splitlines() if line.strip()]
    xml_folder = first_folder(root, _XML_FOLDERS) or root
    annotations = {
        file.relative_to(xml_folder).with_suffix("").as_posix(): file
        for file in sorted(xml_folder.rglob("*.[xX][mM][lL]"))
        if not file.name.startswith(".")
    }
    if not annotations:
        return None
    image_folder = first_folder(root, _IMAGE_FOLDERS) or root
    images = photos_by_stem(image_folder)
    if names is None:
        names = list(annotations)
        if unlabelled := images.keys() - annotations.keys():
            log.warning(
                "%d images of %s have no XML file, and are left out: %s.",
                len(unlabelled),
                path,
                some(sorted(unlabelled)),
            )
    for name in names:
        if name not in annotations:
            raise UsageError(
                f"{path} lists {quoted(name)}, and {xml_folder} has no such XML file; list one name a line."
            )
        if name not in images:
            raise UsageError(
                f"{annotations[name]} has no image of its name in {image_folder}; add it, or remove the file."
            )
    return [(images[name], annotations[name]) for name in names]


def voc_boxes(pairs: Sequence[tuple[Path, Path]], classes: Classes) -> list[TrueBoxes]:
    """Coordinates are taken as they are written, as torchvision takes them."""
    index = ClassIndex(classes)
    images = []
    for image, file in pairs:
        annotation = _parsed(file)
        objects = enumerate(annotation.findall("object"), 1)
        boxes = [_box(element, f"{file}, object {number}", index) for number, element in objects]
        size = None
        if (stated := annotation.find("size")) is not None:
            height, width = (round(_number(stated, side, f"{file}, size")) for side in ("height", "width"))
            size = (height, width) if height and width else None  # labelImg writes 0 where it cannot tell
        images.append(WrittenImage(image, str(file), size, boxes))
    return true_boxes(images)


def voc_names(pairs: Sequence[tuple[Path, Path]]) -> tuple[str, ...]:
    """The names of all the objects, sorted."""
    names = {element.findtext("name", "").strip() for _, file in pairs for element in _parsed(file).findall("object")}
    return tuple(sorted(names))


def _parsed(file: Path) -> ElementTree.Element:
    try:
        annotation = ElementTree.fromstring(read_text(file, _LARGEST_MEGABYTES).lstrip())
    except ElementTree.ParseError as error:
        raise UsageError(f"{file} is not valid XML ({error}); correct it or remove it.") from error
    for element in annotation.iter():
        element.tag = element.tag.rpartition("}")[2]  # without a namespace
    if annotation.tag != "annotation":
        raise UsageError(f"{file} starts with <{annotation.tag}>, and a VOC file with <annotation>; move it away.")
    return annotation


def _box(element: ElementTree.Element, where: str, index: ClassIndex) -> WrittenBox:
    x0, y0, x1, y1 = (_number(element, f"bndbox/{side}", where) for side in _SIDES)
    attributes = {each.findtext("name"): each.findtext("value") for each in element.findall("attributes/attribute")}
    corners = upright_box((x0, y0, x1, y1), attributes.get("rotation"), where)
    class_index = index.of(element.findtext("name", "").strip(), where)
    return WrittenBox(where, corners, class_index, is_difficult=is_set(element.findtext("difficult")))


def _number(element: ElementTree.Element, path: str, where: str) -> float:
    text = element.findtext(path, "")
    try:
        number = float(text)
        round(number)  # refuses NaN and infinity
    except (ValueError, OverflowError):
        raise UsageError(f"{where}: <{path}> holds {quoted(text)}; give a number such as 12 or 12.5.") from None
    return number

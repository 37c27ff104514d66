"""Reads Pascal VOC's XML: one file of boxes for each image."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from xml.etree import ElementTree

from deploykit.common.core.annotations import TrueBoxes
from deploykit.common.core.classes import Classes
from deploykit.common.datasets.boxes import WrittenBox, WrittenImage, is_set, true_boxes, upright_box
from deploykit.common.datasets.labels import ClassIndex
from deploykit.common.host.textfiles import read_text
from deploykit.errors import UsageError, quoted

_SIDES = ("xmin", "ymin", "xmax", "ymax")


def voc_boxes(pairs: Mapping[Path, Path], classes: Classes) -> list[TrueBoxes]:
    """Reads each photo's boxes. Coordinates are taken as they are written, as torchvision takes them."""
    index = ClassIndex(classes)
    images = []
    for image, file in pairs.items():
        annotation = _parsed(file)
        objects = enumerate(annotation.findall("object"), 1)
        boxes = [_box(element, f"{file}, object {number}", index) for number, element in objects]
        size = None
        if (stated := annotation.find("size")) is not None:
            height, width = (round(_number(stated, side, f"{file}, size")) for side in ("height", "width"))
            size = (height, width) if height and width else None  # labelImg writes 0 where it cannot tell
        images.append(WrittenImage(image, str(file), size, boxes))
    return true_boxes(images)


def voc_names(files: Iterable[Path]) -> tuple[str, ...]:
    """Returns the names of all the objects, sorted."""
    names = {element.findtext("name", "").strip() for file in files for element in _parsed(file).findall("object")}
    return tuple(sorted(names))


def _parsed(file: Path) -> ElementTree.Element:
    try:
        annotation = ElementTree.fromstring(read_text(file, max_megabytes=100).lstrip())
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

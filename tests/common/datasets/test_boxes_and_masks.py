"""COCO's boxes, VOC's XML and folders of masks."""

import json

import numpy as np
import pytest
from PIL import Image

from deploykit import UsageError
from deploykit.common.core.annotations import VOID
from deploykit.common.core.classes import Classes
from deploykit.common.datasets.dataset import open_dataset
from tests.shapes import MASK_NAMES, NAMES, scene, write_scenes


@pytest.fixture
def root(tmp_path):
    return write_scenes(tmp_path, 3)


def boxes_in(path, names=NAMES):
    return open_dataset(path, Classes(labels=tuple(names)), kind="boxes").labels


def masks_in(path, names=MASK_NAMES):
    return [label.read() for label in open_dataset(path, Classes(labels=tuple(names)), kind="mask").labels]


def with_first_annotation(root, **fields):
    content = json.loads((root / "coco.json").read_text())
    content["annotations"][0] |= fields
    (root / "coco.json").write_text(json.dumps(content))
    return root / "coco.json"


def replace_in(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new, 1))


@pytest.mark.parametrize("name", ["coco.json", ""])
def test_coco_and_voc_give_the_same_boxes_by_the_names_of_their_classes(root, name):
    for seed, label in enumerate(boxes_in(root / name, ["background", "green", "red"])):
        assert label.corners.tolist() == scene(seed)[1]
        assert label.classes.tolist() == [2, 1]


def test_a_list_under_imagesets_picks_its_images(root):
    (root / "ImageSets/Main").mkdir(parents=True)
    (root / "ImageSets/Main/val.txt").write_text("2\r\n0\r\n\r\n")
    assert [label.corners.tolist() for label in boxes_in(root / "ImageSets/Main/val.txt")] == [scene(2)[1], scene(0)[1]]


def test_crowds_and_difficult_objects_are_ignored_and_an_empty_image_stays(root):
    assert boxes_in(with_first_annotation(root, iscrowd=1))[0].is_crowd.tolist() == [True, False]
    assert boxes_in(with_first_annotation(root, iscrowd=0, ignore=1))[0].is_ignored.tolist() == [True, False]
    replace_in(root / "Annotations/0.xml", "<name>red", "<difficult>1</difficult><name>red")
    (root / "Annotations/1.xml").write_text("<annotation/>")
    first, second, _ = boxes_in(root)
    assert first.is_ignored.tolist() == [True, False]
    assert second.corners.shape == (0, 4)


@pytest.mark.parametrize(
    ("bbox", "message"),
    [
        ([300, 10, 20, 20], r"annotations\[0\]: the box from 300, 10 to 320, 30 lies outside 0.jpg"),
        ([30, 10, -20, 20], "0.jpg has a negative size"),
        ([1, 2, 3], "give four numbers"),
    ],
)
def test_a_wrong_box_is_named_with_its_file(root, bbox, message):
    with pytest.raises(UsageError, match=message):
        boxes_in(with_first_annotation(root, bbox=bbox))


@pytest.mark.parametrize("degrees", [0, 30, 90, 200.5])
def test_a_rotated_box_becomes_the_upright_one_around_it(root, degrees):
    turned = np.array([-30 - 10j, 30 - 10j, 30 + 10j, -30 + 10j]) * np.exp(1j * np.radians(degrees)) + (50 + 50j)
    expected = [turned.real.min(), turned.imag.min(), turned.real.max(), turned.imag.max()]
    coco = with_first_annotation(root, bbox=[20, 40, 60, 20], attributes={"rotation": degrees})
    (root / "Annotations/0.xml").write_text(
        "<annotation><object><name>red</name><bndbox><xmin>20</xmin><ymin>40</ymin><xmax>80</xmax><ymax>60</ymax>"
        f"</bndbox><attributes><attribute><name>rotation</name><value>{degrees}</value></attribute></attributes>"
        "</object></annotation>"
    )
    for path in (coco, root):
        assert boxes_in(path)[0].corners[0].tolist() == pytest.approx(expected)


def test_xml_files_find_their_photos_in_any_folders_and_masks_are_no_photos(root):
    (root / "images").rename(root / "frames")
    (root / "Annotations").rename(root / "boxes")
    assert [label.corners.tolist() for label in boxes_in(root)] == [scene(seed)[1] for seed in range(3)]


def test_a_box_that_reaches_outside_is_clipped_and_named(root, caplog):
    assert boxes_in(with_first_annotation(root, bbox=[190, 10, 20, 20]))[0].corners[0].tolist() == [190, 10, 200, 30]
    assert "annotations[0] (0.jpg)" in caplog.text


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("<width>200", "<width>400", "1.xml is for an image 400 wide"),
        ("<name>red", "<name>blue", "1.xml, object 1.*blue"),
        ("<xmin>", "<xmin>x", "1.xml, object 1: <bndbox/xmin>"),
        ("</annotation>", "", "1.xml is not valid XML"),
    ],
)
def test_a_wrong_xml_file_is_named(root, old, new, message):
    replace_in(root / "Annotations/1.xml", old, new)
    with pytest.raises(UsageError, match=message):
        boxes_in(root)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_xml_is_read_as_windows_saves_it(root, encoding):
    file = root / "Annotations/0.xml"
    file.write_text(f'<?xml version="1.0" encoding="{encoding[:6]}"?>\n{file.read_text()}', encoding, newline="\r\n")
    assert boxes_in(root)[0].corners.tolist() == scene(0)[1]


@pytest.mark.parametrize("mode", ["L", "P", "RGB"])
def test_masks_are_read_in_each_usual_form_with_their_void(root, mode):
    values = scene(0)[2]
    values[0, :2] = 255, 3
    Image.fromarray(values).convert(mode).save(root / "masks/0.png")
    mask = masks_in(root)[0]
    assert mask[0, :3].tolist() == [VOID, VOID, 0]
    assert np.array_equal(mask[1:], values[1:])


def test_a_classes_file_in_another_order_maps_the_values(root):
    (root / "classes.txt").write_text("ground\nred\ngreen\n")
    assert np.array_equal(masks_in(root, ["green", "ground", "red"])[0], np.array([1, 2, 0])[scene(0)[2]])


def test_gta5s_ids_become_the_19_training_classes(root):
    (root / "masks").rename(root / "labels")
    for file in (root / "labels").iterdir():
        Image.fromarray(np.resize(np.uint8([7, 26, 33, 0, 34]), (120, 200))).convert("P").save(file)
    road, car, bicycle = 0, 13, 18
    assert masks_in(root, map(str, range(19)))[0][0, :5].tolist() == [road, car, bicycle, VOID, VOID]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.zeros((60, 100), np.uint8), "1.png is 100x60 and its image 200x120"),
        (np.full((120, 200), 9, np.uint8), "1.png holds the value 9"),
        (scene(0)[0], "1.png holds colours"),
    ],
)
def test_a_wrong_mask_is_named(root, values, message):
    Image.fromarray(values).save(root / "masks/1.png")
    with pytest.raises(UsageError, match=message):
        masks_in(root)


def test_boxes_in_another_form_than_cocos_are_pointed_out(root, caplog):
    def rewritten(form):
        content = json.loads((root / "coco.json").read_text())
        for each in content["annotations"]:
            each["bbox"] = form(*each["bbox"])
        (root / "other.json").write_text(json.dumps(content))
        return root / "other.json"

    boxes_in(rewritten(lambda x, y, width, height: [x, y, x + width, y + height]))
    assert "COCO has x, y, width and height" in caplog.text
    with pytest.raises(UsageError, match="are fractions of their images"):
        boxes_in(rewritten(lambda *box: [value / 200 for value in box]))

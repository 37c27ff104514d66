"""YOLO's labels. The expected corners are worked by hand, for images that are 200 wide and 100 high."""

from pathlib import Path

import pytest
from PIL import ExifTags, Image

import deploykit
from deploykit import UsageError
from deploykit.api.arguments import recipe_and_objects
from deploykit.common.core.classes import BACKGROUND, Classes
from deploykit.common.datasets.dataset import declared_names, open_dataset
from deploykit.compiler.meaning.prepared import prepare_model
from deploykit.compiler.planning.plan import plan_export
from deploykit.compiler.training.data import fitting_data
from tests import shapes

BOX, CORNERS = "1 0.5 0.4 0.2 0.6", [[80, 10, 120, 70]]
NAMES = "names: [cat, dog]\n"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(file, text=None):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    if text is None:
        Image.new("RGB", (200, 100)).save(file)
    else:
        Path(file).write_text(text)


def write_set(rows=BOX, yaml=NAMES, folder="set/valid/images"):
    write(f"{folder}/a.1.jpg")
    write(f"{folder.replace('images', 'labels')}/a.1.txt", rows)
    if yaml:
        write("set/data.yaml", yaml)


def boxes(path="set/valid", labels=("cat", "dog")):
    data = open_dataset(Path(path), Classes(labels=labels), kind="boxes")
    return [(own.classes.tolist(), own.corners.round(4).tolist()) for own in data.labels]


@pytest.mark.parametrize(
    ("folder", "fields", "paths"),
    [
        ("set/valid/images", "val: ../valid/images", ["set", "set/data.yaml", "set/valid", "set/valid/images"]),
        ("set/images/val", "path: /content/gone\nval: images/val", ["set", "set/data.yaml", "set/images/val"]),
        ("else/images/val", "path: ../else\nval: [images\\val]", ["set/data.yaml"]),
        ("set/images/val", "val: /content/gone/images/val\ntest:", ["set/data.yaml"]),
        ("set/images/val", "val: gone\ntest: list.txt", ["set/data.yaml:test", "set/list.txt"]),
        ("set/flat", "val: flat", ["set/data.yaml"]),
    ],
)
def test_each_layout_gives_the_same_box(folder, fields, paths):
    write_set(yaml=NAMES + fields, folder=folder)
    write("set/list.txt", "./images/val/a.1.jpg\n")
    for path in paths:
        assert boxes(path) == [([1], CORNERS)]


def test_an_image_with_no_label_file_or_an_empty_one_is_background():
    write_set()
    for name in "bc":
        write(f"set/valid/images/{name}.tif")
    write("set/valid/labels/b.txt", "")
    assert boxes() == [([1], CORNERS), ([], []), ([], [])]


def test_fractions_are_of_the_upright_image():
    write_set()
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (100, 200)).save("set/valid/images/a.1.jpg", exif=exif)
    assert boxes() == [([1], CORNERS)]


def test_classes_are_matched_by_name_and_else_by_number():
    write_set(yaml="names:\n  1: no\n  0: 007\n")
    assert declared_names(Path("set/valid")) == ("007", "no")
    assert boxes(labels=("no", "007"))[0][0] == [0]
    Path("set/data.yaml").unlink()
    assert boxes(labels=(BACKGROUND, "cat", "dog"))[0][0] == [2]


@pytest.mark.parametrize(
    ("rows", "fields"),
    [
        (f"\ufeff{BOX}\r\n\r\n{BOX}", ""),
        ("1.0\t0,5\t0,4\t0,2\t0,6", ""),
        ("1 0.4 0.1 0.6 0.3 0.5 0.7", ""),
        ("1 0.5 0.1 0.6 0.4 0.5 0.7 0.4 0.4", ""),
        (f"{BOX} 0.45 0.3 2 0 0 0", "kpt_shape: [2, 3]"),
    ],
    ids=["repeated", "decimal commas", "polygon", "oriented", "pose"],
)
def test_other_rows_give_their_box(rows, fields):
    write_set(rows, NAMES + fields)
    assert boxes() == [([1], CORNERS)]


@pytest.mark.parametrize(
    ("rows", "yaml", "message"),
    [
        (f"{BOX} 0.9", NAMES, "a.1.txt, line 1: this is no box.*without a score or an angle"),
        ("1 100 40 40 60", NAMES, "as fractions"),
        (f"{BOX} 0.45 0.3 2 0 0 0", NAMES, "add `kpt_shape`"),
        (f"{BOX} 0.45 0.3 0.5 0.5", "", "a pose's keypoints"),
        ("dog 0.5 0.4 0.2 0.6", NAMES, "line 1: .*'dog'"),
        ("2 0.5 0.4 0.2 0.6", NAMES, "data.yaml has no class 2"),
        (BOX, "names: [cat, fox, owl]", "fox"),
        (BOX, "nc: 2", "needs `names`"),
        (BOX, "names: [cat", "not valid YAML"),
    ],
)
def test_what_could_be_misread_is_refused(rows, yaml, message):
    write_set(rows, yaml)
    with pytest.raises(UsageError, match=message):
        boxes()


def test_data_takes_the_training_split_and_eval_the_other(detector_bundle):
    for number, split in enumerate(["train"] * 3 + ["val"] * 2):
        pixels, corners, _ = shapes.scene(number)
        rows = [
            f"{1 - index} {(x0 + x1) / 400} {(y0 + y1) / 240} {(x1 - x0) / 200} {(y1 - y0) / 120}"
            for index, (x0, y0, x1, y1) in enumerate(corners)
        ]
        write(f"labels/{split}/{number}.txt", "\n".join(rows))
        Path(f"images/{split}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"images/{split}/{number}.png")
    write("data.yaml", "train: images/train\nval: images/val\nnames: [green, red]")
    found = deploykit.evaluate(detector_bundle, "data.yaml")
    assert (found.count, found.metrics["ap50"]) == (2, pytest.approx(1))

    keywords = shapes.INPUT | {"model": shapes.ColourDetector(), "labels": shapes.NAMES, "data": "data.yaml"}
    plan = plan_export(*recipe_and_objects(keywords | {"quant": "pact", "set": ["train.distill=0"]}))
    data = fitting_data(plan, prepare_model(plan))
    assert sorted(file.stem for file in (*data.fit, *data.unfitted)) == ["0", "1", "2"]
    assert data.fit.labels[0].classes.tolist() == [0, 1]

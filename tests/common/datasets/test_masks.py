"""Which files are masks, and which class each of their values stands for."""

import numpy as np
import pytest
from PIL import Image

from deploykit import UsageError
from deploykit.common.core.annotations import VOID
from deploykit.common.core.classes import Classes
from deploykit.common.core.outputs import Meaning
from deploykit.common.datasets import mask_values
from deploykit.common.datasets.dataset import declared_names, open_dataset
from deploykit.common.tasks.registry import make_task

TWO = Classes(labels=("__background__", "defect"))
THREE = Classes(labels=("sky", "road", "car"))
NOISE = np.random.default_rng(0).integers(0, 256, (24, 24, 3), np.uint8)


def save(pixels, file, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(file, **options)


def stripes(*values, dtype=np.uint8):
    return np.tile(np.repeat(np.array(values, dtype), 24 // len(values)), (24, 1))


def write(root, masks, photo="images/{}.jpg", mask="masks/{}.png"):
    for number, values in enumerate(masks):
        save(NOISE, root / photo.format(number))
        save(values, root / mask.format(number))
    return root


def labels_in(path, classes):
    return open_dataset(path, classes, kind="mask").labels


def read(path, classes):
    return [label.read().tolist() for label in labels_in(path, classes)]


def expected(*rows):
    return [stripes(*row, dtype=np.int16).tolist() for row in rows]


@pytest.mark.parametrize(
    ("photo", "mask", "rival"),
    [
        ("a{}.jpg", "a{}_mask.png", None),
        ("a{}.png", "a{}_L.png", None),
        ("a{}.jpg", "a{}.png", None),
        ("img_{}.png", "mask_{}.png", None),
        ("case{}/image.png", "case{}/mask.png", None),
        ("scans/{}.png", "truth/{}.png", None),
        ("train/{}.png", "trainannot/{}.png", None),
        ("Input/x{}.jpg", "GroundTruth/x{}_segmentation.png", None),
        ("split{}/images/a.jpg", "split{}/masks/a.png", None),
        ("JPEGImages/{}.jpg", "SegmentationClass/{}.png", "SegmentationObject/{}.png"),
        ("leftImg8bit/ulm/{}_leftImg8bit.png", "gtFine/ulm/{}_gtFine_labelIds.png", "gtFine/ulm/{}_gtFine_color.png"),
    ],
)
def test_masks_are_paired_with_their_photos_and_never_taken_for_photos(tmp_path, photo, mask, rival):
    rows = [(0, 1), (2, 0), (1, 2)]
    if rival:
        write(tmp_path, [stripes(7)] * 3, photo, rival)
    write(tmp_path, [stripes(*row) for row in rows], photo, mask)
    for classes in (None, THREE):
        assert list(open_dataset(tmp_path, classes, kind="mask")) == [tmp_path / photo.format(n) for n in range(3)]
    assert read(tmp_path, THREE) == expected(*rows)


def test_photos_of_face_masks_are_photos(tmp_path):
    data = open_dataset(write(tmp_path, [NOISE] * 2, "plain/{}.png", "mask/{}.png"), TWO, kind="mask")
    assert (len(data), data.labels) == (4, None)


def test_masks_that_are_named_after_no_photo_are_refused_as_labels_and_are_no_photos(tmp_path):
    write(tmp_path, [stripes(0, 1)], "images/a.jpg", "masks/b.png")
    assert list(open_dataset(tmp_path, None, kind="mask")) == [tmp_path / "images/a.jpg"]
    with pytest.raises(UsageError, match=r"has no image for .*b\.png"):
        read(tmp_path, TWO)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("ImageSets/Segmentation/val.txt", "2\n0\n"),
        ("val.txt", "2\n0\n"),
        ("splits/val.txt", "../images/2.jpg\n../images/0.jpg"),
        ("val.txt", "images/2.jpg masks/2.png\nimages/0.jpg masks/0.png"),
        ("val.csv", "image,mask\n2.jpg,2.png\n0.jpg,0.png"),
    ],
)
def test_a_list_picks_a_split(tmp_path, monkeypatch, name, text):
    listing = write(tmp_path, [stripes(value) for value in range(3)]) / name
    listing.parent.mkdir(parents=True, exist_ok=True)
    listing.write_text(text)
    monkeypatch.chdir(listing.parent)
    for path in (listing, listing.relative_to(listing.parent)):
        assert read(path, THREE) == expected((2,), (0,))
    (tmp_path / "masks/0.png").unlink()
    with pytest.raises(UsageError, match=r"lacks its image or its mask|0\.png cannot be read"):
        read(listing, THREE)


@pytest.mark.parametrize(("last", "classes"), [((0, 255), (0, 1)), ((0, 1, 255), (0, 1, VOID))])
def test_one_rare_mask_decides_what_white_means(tmp_path, monkeypatch, last, classes):
    monkeypatch.setattr(mask_values, "_PIXELS_TO_JUDGE", 0)
    monkeypatch.setattr(mask_values, "_MASKS_TO_JUDGE", 1)
    write(tmp_path, [stripes(0)] * 9 + [stripes(*last)])
    assert read(tmp_path, TWO)[-1:] == expected(classes)


@pytest.mark.parametrize("form", ["jpeg", "16 bits", "1 bit", "alpha"])
def test_black_and_white_is_read_in_each_form(tmp_path, form):
    disc = np.hypot(*np.mgrid[-11:13, -9:15]) < 7
    white = disc.astype(np.uint8) * 255
    forms = {"16 bits": white * np.uint16(257), "1 bit": disc, "alpha": np.dstack([white * 0] * 3 + [white])}
    write(tmp_path, [forms.get(form, np.dstack([white] * 3))], mask="masks/{}.png" if form in forms else "masks/{}.jpg")
    assert read(tmp_path, TWO) == [disc.tolist()]


@pytest.mark.parametrize(
    ("masks", "suffix", "classes", "message"),
    [
        ([stripes(0, 1), stripes(0, 255)], "png", TWO, "with 1 and others with 255"),
        ([stripes(0, 255)], "png", THREE, "black and white, and the model has 3 classes"),
        ([stripes(0, 128, 255)], "png", TWO, "holds the value 128"),
        ([stripes(0, 1)], "jpg", TWO, "is a JPEG"),
        ([stripes(0, 1, 2)], "jpg", THREE, "is a JPEG"),
        ([stripes(0, 0.7, dtype=np.float32)], "tif", TWO, "holds fractions"),
    ],
)
def test_values_that_could_be_misread_are_refused(tmp_path, masks, suffix, classes, message):
    with pytest.raises(UsageError, match=message):
        read(write(tmp_path, masks, mask=f"masks/{{}}.{suffix}"), classes)


@pytest.mark.parametrize(
    ("text", "values", "classes", "meant"),
    [
        ("unlabelled\nsky\nroad\ncar", (0, 1, 3), THREE, (VOID, 0, 2)),
        ("sky\nroad\ncar\nvoid", (0, 1, 3), THREE, (0, 1, VOID)),
        ("void\nx\ny\nz", (0, 1, 3), THREE, (VOID, 0, 2)),
        ("1,sky\n2,road\n3,car", (0, 1, 3), THREE, (VOID, 0, 2)),
        ("Pixel Value, Class\n0, car\n128, sky\n255, road", (0, 128, 255), THREE, (2, 0, 1)),
        ("defect\nground", (0, 1), TWO, (1, 0)),
        ("0,background\n1,defect\n255,void", (0, 255), TWO, (0, VOID)),
        ("0,defect\n255,good", (0, 255), TWO, (1, 0)),
        ("defect", (0, 1), TWO, (0, 1)),
    ],
)
def test_a_file_of_names_says_what_each_value_is(tmp_path, text, values, classes, meant):
    (write(tmp_path, [stripes(*values)]) / "classes.txt").write_text(text)
    assert read(tmp_path, classes) == expected(meant)
    assert len(declared_names(tmp_path)) >= len(text.splitlines()) - 1


def test_names_in_another_order_that_miss_some_classes_are_refused(tmp_path):
    (write(tmp_path, [stripes(0, 1, 2)]) / "classes.txt").write_text("car\nheaven\nstreet")
    with pytest.raises(UsageError, match="lack the model's sky, road"):
        read(tmp_path, THREE)


@pytest.mark.parametrize(
    ("values", "reduce_labels", "meant", "is_guess"),
    [
        ((1, 2, 3), None, (0, 1, 2), False),
        ((0, 1, 255), True, (VOID, 0, VOID), False),
        ((1, 2, 3), False, (1, 2, VOID), False),
        ((0, 1, 3), None, (0, 1, VOID), True),
    ],
)
def test_classes_count_from_1_if_the_values_or_the_setting_say_so(tmp_path, values, reduce_labels, meant, is_guess):
    classes = Classes(labels=THREE.labels, reduce_labels=reduce_labels)
    assert read(write(tmp_path, [stripes(*values)]), classes) == expected(meant)
    assert labels_in(tmp_path, classes)[0].numbering.is_guess == is_guess


@pytest.mark.parametrize(("values", "wrong", "right"), [((0, 1, 2, 3), None, True), ((0, 0, 1, 2), True, False)])
def test_the_models_answers_overturn_the_numbering(tmp_path, values, wrong, right):
    write(tmp_path, [stripes(*values)])
    task = make_task(THREE, Meaning("segmentation", 3, locations=(24, 24)))
    exact, blind = (task.decide([stripes(*row, dtype=np.int16)]) for row in ((0, 0, 1, 2), (0,)))
    labels = labels_in(tmp_path, Classes(labels=THREE.labels, reduce_labels=wrong))
    task.doubt_about_labels(blind, labels)
    with pytest.raises(UsageError, match="if their values are shifted by one"):
        task.doubt_about_labels(exact, labels)
    labels = labels_in(tmp_path, Classes(labels=THREE.labels, reduce_labels=right))
    assert task.doubt_about_labels(exact, labels) is None
    assert task.metrics(exact, labels)["miou"] == 1

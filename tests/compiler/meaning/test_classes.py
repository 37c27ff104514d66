"""Where the names of a model's classes come from."""

import pytest
from PIL import Image
from torch import nn

from deploykit import UsageError
from tests.compiler.sources.preparing import prepared
from tests.shapes import HALF

INPUT = {"resize_to": 8, "interpolation": "bilinear", "mean": HALF, "std": HALF, "quant": "ptq"}


def by_brightness(outputs=1, as_map=False):
    layer = nn.Conv2d(3, outputs, 1)
    nn.init.ones_(layer.weight)
    return layer if as_map else nn.Sequential(layer, nn.AdaptiveAvgPool2d(1), nn.Flatten())


@pytest.mark.parametrize(
    ("task", "text", "expected"),
    [
        ("binary", "defect", ("not defect", "defect")),
        ("binary", "fine,defect", ("fine", "defect")),
        ("binary", None, ("0", "1")),
        ("segmentation", "road", ("__background__", "road")),
        ("segmentation", "field\nroad", ("field", "road")),
        ("segmentation", None, ("__background__", "1")),
    ],
)
def test_beside_one_logit_class_0_needs_no_name(tmp_path, task, text, expected):
    (tmp_path / "labels.txt").write_text(text or "")
    labels = tmp_path / "labels.txt" if text else None
    model = prepared(by_brightness(as_map=task == "segmentation"), **INPUT, task=task, labels=labels)
    assert model.classes.labels == expected


@pytest.mark.parametrize(
    ("outputs", "colours", "expected"),
    [
        (1, {"bright": "white", "dark": "black"}, ("dark", "bright")),
        (1, {"0": "white", "1": "black"}, ("0", "1")),
        (2, {"bright": "white", "dark": "black"}, ("bright", "dark")),
        (2, {"1": "white", "2": "black"}, ("1", "2")),
        (3, {"bright": "white", "dark": "black"}, ("0", "1", "2")),
    ],
)
def test_folders_name_the_classes_if_there_is_one_for_each(tmp_path, outputs, colours, expected):
    for name, colour in colours.items():
        (tmp_path / "data" / name).mkdir(parents=True)
        Image.new("RGB", (8, 8), colour).save(tmp_path / "data" / name / "a.png")
    task = "binary" if outputs == 1 else "classification"
    assert prepared(by_brightness(outputs), **INPUT, task=task, data=tmp_path / "data").classes.labels == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"labels": ["a", "b"]}, "lists 2 labels, but the model has 3 outputs"),
        ({"num_classes": 2}, "`num_classes` is 2, but Sequential has 3 classes"),
        ({"reduce_labels": True}, "is for masks, and the task is classification"),
    ],
)
def test_classes_that_do_not_fit_are_refused(flags, message):
    with pytest.raises(UsageError, match=message):
        prepared(by_brightness(3), **INPUT, task="classification", **flags)

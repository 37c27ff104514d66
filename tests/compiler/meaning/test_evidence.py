"""Values get a softmax or a sigmoid only if something shows that they are logits."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import deploykit
from deploykit import ModelError, UsageError
from deploykit.api.arguments import recipe_and_objects
from deploykit.compiler.meaning.prepared import prepare_model
from deploykit.compiler.planning.plan import plan_export
from tests.compiler.sources.preparing import prepared, shown
from tests.shapes import HALF, NAMES, ColourDetector, colour_segmenter
from tests.support import leaves

INPUT = {"resize_to": 32, "interpolation": "bilinear", "mean": HALF, "std": HALF}


def giving(*values, as_map=False):
    torch.manual_seed(0)
    layer = nn.Conv2d(3, len(values), 1)
    layer.weight.data *= 0.01
    layer.bias.data = torch.tensor(values)
    return layer if as_map else nn.Sequential(nn.AdaptiveAvgPool2d(1), layer, nn.Flatten())


class InYears(nn.Conv2d):
    def forward(self, images):
        return 18 + super().forward(images).mean((2, 3))


@pytest.mark.parametrize(
    "model",
    [
        giving(18.11),
        giving(0.8),
        giving(35.0, -20.0, -12.0),
        giving(172.0, 65.0, 18.0),
        giving(0.9, -0.1, 0.7),
        InYears(3, 1, 1),
    ],
)
def test_measurements_get_no_probability_and_the_advice_returns_them(model):
    with pytest.raises(UsageError, match=r'nothing shows that it gives logits.*task="regression"'):
        prepared(model, **INPUT)
    expected = model(torch.ones(1, 3, 32, 32))[0].tolist()
    white = Image.new("RGB", (32, 32), "white")
    assert shown(prepared(model, **INPUT, task="regression"), white).values == pytest.approx(expected)
    assert shown(prepared(model, **INPUT, task="embedding"), white).embedding == pytest.approx(expected)


def test_int8_is_refused_for_one_number_whose_damage_the_gate_cannot_see():
    with pytest.raises(UsageError, match='use `task="regression"`'):
        prepared(giving(18.11), **INPUT, task="embedding", quant="ptq")


@pytest.mark.parametrize("values", [(7.5,), (3.0, 4.0, 2.0)])
def test_a_map_that_may_be_no_mask_is_asked_about(values):
    with pytest.raises(UsageError, match="nothing shows that they are the logits of a mask"):
        prepared(giving(*values, as_map=True), **INPUT)
    assert prepared(giving(*values, as_map=True), **INPUT, task="segmentation").task.name == "segmentation"


def test_masks_show_that_a_map_holds_logits(scenes):
    assert prepared(colour_segmenter(), **INPUT, val=scenes).task.name == "segmentation"


def test_a_trained_classifier_needs_no_word(shared):
    flags = {"checkpoint": shared / "cifar10/resnet20-12fca82f.th", "allow_pickle": True}
    assert prepared("cifar_resnet20", **INPUT, **flags).task.name == "classification"


def test_balanced_values_labels_and_a_threshold_each_show_logits():
    assert prepared(giving(2.0, -3.0, 1.2), **INPUT).task.name == "classification"
    assert prepared(giving(5.0, 6.0), **INPUT, labels=["a", "b"]).task.name == "classification"
    assert prepared(giving(18.11), **INPUT, threshold=0.3).task.name == "binary"


@pytest.fixture
def listed(tmp_path):
    def write(header, *cells):
        for number in range(len(cells)):
            Image.new("RGB", (8, 8)).save(tmp_path / f"{number}.png")
        lines = [header, *(f"{number}.png,{cell}" for number, cell in enumerate(cells))]
        (tmp_path / "list.csv").write_text("\n".join(lines))
        return tmp_path / "list.csv"

    return write


@pytest.mark.parametrize(
    ("lines", "flags", "task"),
    [
        (("path,tags", "a|b", "c", "a"), {"labels": list("abc")}, "multilabel"),
        (("path,tags", "a|b", "c", "a"), {"labels": list("abc"), "threshold": 0.3}, "multilabel"),
        (("path,tags", "a|b", "c", "a"), {}, "multilabel"),
        (("path,tags", "0 2", "1", "2"), {}, "multilabel"),
        (("path,a,b,c", "1,1,0", "0,0,1", "1,0,0"), {}, "multilabel"),
        (("path,label", "a", "c", "b"), {}, "classification"),
        (("path,label", "0", "2", "1"), {}, "classification"),
        (("path,tags", "a|b", "c", "a"), {"labels": list("abc"), "task": "classification"}, "classification"),
    ],
)
@pytest.mark.parametrize("flag", ["data", "val"])
def test_the_labels_decide_between_classes_and_tags(listed, lines, flags, task, flag):
    model = prepared(giving(1.0, 2.0, 3.0), **INPUT, **flags, **{flag: listed(*lines)}, quant="ptq")
    assert (model.task.name, model.task.meaning.score) == (task, "sigmoid" if task == "multilabel" else "softmax")


@pytest.mark.parametrize(("labels", "task"), [([[1, 0, 1], [0, 1, 0]], "multilabel"), ([2, 0], "classification")])
def test_so_do_labels_in_python(labels, task):
    keywords = INPUT | {"model": giving(1.0, 2.0, 3.0), "val": (leaves(2), np.array(labels))}
    assert prepare_model(plan_export(*recipe_and_objects(keywords))).task.name == task


def test_labels_that_are_measurements_show_nothing(listed, tmp_path):
    with pytest.raises(UsageError, match="nothing shows that it gives logits"):
        deploykit.export(giving(18.11), **INPUT, val=listed("path,label", "18.5", "31"), out=tmp_path / "b")


def test_balanced_values_get_a_warning_and_labels_that_are_numbers_overturn_the_guess(listed, caplog):
    model = giving(2.0, -3.0, 1.2)
    for flags in ({}, {"score": "none"}):
        caplog.clear()
        assert prepared(model, **INPUT, **flags).task.name == "classification"
        assert 'task="regression"' in caplog.text
    with pytest.raises(UsageError, match='task="regression"'):
        prepared(model, **INPUT, val=listed("path,yaw,pitch,roll", "1.5,-3,2", "20,4.5,-7"))


class WithMore(ColourDetector):
    """Returns its boxes first, and its scores last."""

    def __init__(self, scores="scores", **widths):
        super().__init__()
        self.scores, self.widths = scores, widths

    def forward(self, images):
        found = super().forward(images)
        more = {
            name: -found["scores"].amax(2, keepdim=True).expand(-1, -1, width) for name, width in self.widths.items()
        }
        return {"boxes": found["boxes"], **more, self.scores: found["scores"]}


@pytest.mark.parametrize("scores", ["scores", "cls", "last"])
def test_a_detectors_keypoints_are_named_and_not_taken_for_its_scores(caplog, scores):
    assert prepared(WithMore(scores, keypoints=10), **INPUT, labels=NAMES).objective.head == (scores,)
    assert "left out: keypoints of shape (N, 2, 10)" in caplog.text


def test_outputs_that_could_each_be_the_scores_are_asked_about():
    with pytest.raises(UsageError, match='`task="detection"` `head=NAME`'):
        prepared(WithMore("b", a=2), **INPUT, labels=NAMES)
    assert prepared(WithMore("b", a=2), **INPUT, labels=NAMES, task="detection", head="b").objective.head == ("b",)


@pytest.mark.parametrize("more", [{"objectness": 1}, {"conf": 1}, {"x": 1}, {"angle": 2}], ids=str)
def test_an_output_that_changes_a_detectors_answer_is_refused(more):
    with pytest.raises(ModelError, match=f"also returns {next(iter(more))} for each box"):
        prepared(WithMore(**more), **INPUT, labels=NAMES)


def test_a_detector_with_one_class_is_a_detector():
    class OnlyRed(ColourDetector):
        def forward(self, images):
            found = super().forward(images)
            return {"logits": found["scores"][..., :1], "pred_boxes": found["boxes"]}

    assert prepared(OnlyRed(), **INPUT, labels=["red"]).task.name == "detection"

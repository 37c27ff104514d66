"""Heads that pack boxes and scores into one tensor. Each holds one box, which is worked out by hand."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torch import nn

import deploykit
from deploykit import GateError, ModelError, Predictor, UsageError
from deploykit.common.bundle.reader import Bundle
from deploykit.common.config.recipes import build_recipe
from deploykit.compiler.meaning.prepared import prepare_model
from deploykit.compiler.planning.plan import Given, plan_export
from deploykit.compiler.sources.graph_files.operators import OPERATORS
from deploykit.compiler.sources.quiet import quietly
from tests.support import QUICK

SIZE = (64, 96)
CELLS = 8 * 12 + 4 * 6 + 2 * 3
INPUT = {"input_size": SIZE, "mean": (0, 0, 0), "std": (1, 1, 1), "interpolation": "bilinear"}
NAMES = ["cat", "dog", "bird"]
BOX = (24, 8, 56, 40)  # its centre is (40, 24), and its sides are 32
AT = 8 * 12 + 1 * 6 + 2  # the cell of stride 16 in row 1 and column 2


class Head(nn.Module):
    def __init__(self, *outputs):
        super().__init__()
        self.layer, self.outputs = nn.Conv2d(3, 1, 1), outputs

    def forward(self, images):
        one = 1 + 0 * self.layer(images).mean((1, 2, 3))
        outputs = [one.view(-1, *[1] * each.ndim) * each for each in self.outputs]
        return outputs[0] if len(outputs) == 1 else outputs


def table(count, usual, found):
    rows = torch.tensor(usual, dtype=torch.float32).repeat(count, 1)
    rows[min(AT, count - 1)] = torch.tensor(found)
    return rows


WEAK = [0.001] * 3
HEADS = {
    "yolov5": table(3 * CELLS, [30, 30, 9, 9, 0.001, *WEAK], [40, 24, 32, 32, 0.9, 0.7, 0.8, 0.1]),
    "yolov8": table(CELLS, [30, 30, 9, 9, *WEAK], [40, 24, 32, 32, 0.63, 0.72, 0.09]).T,
    "yolox": table(CELLS, [-0.2, 1.2, 1.5, -1, 0.001, *WEAK], [0.5, 0.5, 0.693147, 0.693147, 0.9, 0.7, 0.8, 0.1]),
    "rows": table(20, [5, 5, 9, 9, 0.001, 2], [*BOX, 0.72, 1]),
}
DECODED_YOLOX = HEADS["yolov5"][:CELLS]


def prepared(*outputs, **flags):
    return prepare_model(plan_export(build_recipe(flags=INPUT | flags), Given(Head(*outputs))))


def assert_reads_the_box(model):
    outputs = model.objective.run(model.network, [torch.zeros(1, *model.spec.shape, dtype=torch.uint8)])
    (shown,) = model.task.show([model.task.merge(model.task.answers(outputs))], topk=1)
    (found,) = shown.predictions  # the second class also passes the threshold, but a box has only its best
    assert (found.index, found.score) == (1, pytest.approx(0.72))
    assert found.box == pytest.approx(
        [side / whole for side, whole in zip(BOX, SIZE[::-1] * 2, strict=True)], abs=0.006
    )


@pytest.mark.parametrize("layout", HEADS)
def test_a_layout_is_found_from_the_shape_and_the_values(layout):
    model = prepared(HEADS[layout], **({"labels": NAMES} if layout == "rows" else {}))
    assert model.objective.yolo.layout == layout
    assert_reads_the_box(model)


def test_a_column_that_may_be_an_objectness_or_a_class_is_settled_by_the_labels_or_the_flag():
    with pytest.raises(UsageError, match=r"give .box_layout=.yolov5.. or .box_layout=.yolov8"):
        prepared(DECODED_YOLOX)
    assert_reads_the_box(prepared(DECODED_YOLOX, labels=NAMES))
    assert_reads_the_box(prepared(DECODED_YOLOX, box_layout="yolov5"))
    assert_reads_the_box(prepared(HEADS["yolov8"].T, labels=NAMES))


def test_any_number_of_candidates_will_do_with_the_labels_or_the_flag():
    assert_reads_the_box(prepared(HEADS["yolov5"][100:120], labels=NAMES))
    assert_reads_the_box(prepared(HEADS["yolov8"][:, 100:120], box_layout="yolov8"))


def test_boxes_between_0_and_1_may_be_undecoded_so_export_asks():
    fractions = HEADS["yolov5"] / torch.tensor([96, 64, 96, 64, 1, 1, 1, 1])
    with pytest.raises(UsageError, match=r"give .box_layout=.yolov5"):
        prepared(fractions)
    assert_reads_the_box(prepared(fractions, box_layout="yolov5"))


@pytest.mark.parametrize(("actual", "stated"), [("yolox", "yolov5"), ("yolov5", "yolox"), ("yolov8", "yolov5")])
def test_a_stated_layout_that_the_values_contradict_is_refused(actual, stated):
    with pytest.raises(UsageError, match=f"do not fit .box_layout=.{stated}"):
        prepared(HEADS[actual], box_layout=stated)


def test_rows_need_to_know_the_number_of_classes():
    with pytest.raises(UsageError, match="not how many there are"):
        prepared(HEADS["rows"])
    with pytest.raises(UsageError, match="boxes of class 2, but has 2 labels"):
        prepared(HEADS["rows"], labels=NAMES[:2])


def test_rows_for_every_anchor_are_suppressed_and_an_only_class_is_no_probability():
    model = prepared(table(3 * CELLS, [5, 5, 9, 9, 0.001, 0], [*BOX, 0.72, 0]), labels=["cat"])
    assert (model.objective.yolo.layout, model.task.meaning.nms) == ("rows", 0.7)
    assert prepared(HEADS["rows"], labels=NAMES).task.meaning.nms is None


def test_corners_are_told_from_large_sizes_by_how_they_move():
    head = HEADS["yolov8"].clone()
    head[0], head[2:4] = torch.linspace(3, 60, CELLS), 120
    assert prepared(head).objective.box_format == "cxcywh"
    head[2] = head[0] + 20
    assert prepared(head).objective.box_format == "xyxy"


def test_a_threshold_of_zero_is_kept():
    assert prepared(HEADS["yolov8"], threshold=0).task.meaning.threshold == 0


def test_a_pose_or_mask_head_is_refused_by_name():
    keypoints = torch.tensor([30, 20, 0.5] * 17)[:, None].expand(-1, CELLS)
    with pytest.raises(ModelError, match="gives poses"):
        prepared(torch.cat([HEADS["yolov8"], keypoints]))
    with pytest.raises(ModelError, match="gives instance masks"):
        prepared(torch.cat([HEADS["yolov8"], torch.full((32, CELLS), -0.3)]), torch.ones(32, 16, 24))


def as_onnx(head, path, **metadata):
    with quietly():
        torch.onnx.export(Head(head), (torch.zeros(1, 3, *SIZE),), path, dynamo=False)
    model = onnx.load(path)
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, path)
    return path


ULTRALYTICS = {"stride": "32", "imgsz": str(list(SIZE)), "names": str(dict(enumerate(NAMES))), "license": "AGPL-3.0"}


def test_an_ultralytics_file_needs_no_flag(tmp_path):
    path = as_onnx(HEADS["yolov8"], tmp_path / "yolo.onnx", task="detect", **ULTRALYTICS)
    bundle = deploykit.export(path, out=tmp_path / "bundle")
    manifest = Bundle.open(bundle).manifest
    assert (manifest.model.licence, manifest.preprocessing.border) == ("AGPL-3.0", (114, 114, 114))
    assert (manifest.meaning.threshold, manifest.meaning.nms) == (0.25, 0.7)
    with Predictor(bundle) as predictor:
        (found,) = predictor.predict(Image.new("RGB", (192, 96))).predictions  # halved, with 8 rows of grey above
    assert (found.label, found.box) == ("dog", pytest.approx((48, 0, 112, 64), abs=0.01))


def test_a_yolov5_file_of_any_size_keeps_its_letterbox(tmp_path):
    path = as_onnx(HEADS["yolov5"], tmp_path / "yolo.onnx", stride="32", names=ULTRALYTICS["names"])
    graph = onnx.load(path)
    for side, name in zip(graph.graph.input[0].type.tensor_type.shape.dim[2:], "hw", strict=True):
        side.dim_param = name
    onnx.save(graph, path)
    steps = prepare_model(plan_export(build_recipe(flags={"model": str(path), "input_size": SIZE}))).preprocessing
    assert (steps.resize, steps.keep_ratio, steps.border) == (SIZE, True, (114, 114, 114))


def test_a_classifier_of_yolov5_does_not_get_a_detectors_preprocessing(tmp_path):
    path = as_onnx(torch.tensor([1.0, 0, -1]), tmp_path / "yolo.onnx", stride="32", names=ULTRALYTICS["names"])
    with pytest.raises(UsageError, match="does not say how its input is prepared"):
        deploykit.export(path)


def test_a_fault_in_the_scores_alone_fails_the_comparison_with_the_file(monkeypatch, tmp_path):
    path, multiply = as_onnx(HEADS["yolov8"], tmp_path / "yolo.onnx", **ULTRALYTICS), OPERATORS["Mul"]
    monkeypatch.setitem(OPERATORS, "Mul", lambda call: (x := multiply(call)) - 0.1 * x * (x < 1))
    with pytest.raises(GateError, match=r"yolo\.onnx -> eager model"):
        deploykit.export(path, out=tmp_path / "bundle")


def test_the_metadata_of_rotated_boxes_is_refused_although_the_angle_looks_like_a_class(tmp_path):
    with pytest.raises(ModelError, match="gives rotated boxes"):
        deploykit.export(as_onnx(HEADS["yolov8"], tmp_path / "yolo.onnx", task="obb", **ULTRALYTICS))


def test_the_example_for_an_unknown_head_works_as_it_is_printed(cli, tmp_path):
    head = table(24, [5, 5, 9, 9, -9, -9, -9], [*BOX, -9, 3, -9]).T.reshape(7, 4, 6)
    flags = ("--mean", 0, 0, 0, "--std", 1, 1, 1, "--task", "detection")
    printed = cli("export", as_onnx(head, tmp_path / "odd.onnx"), *flags).err
    assert "no head that deploykit knows" in printed
    example = re.search(r"^import .*", printed, re.MULTILINE | re.DOTALL)[0]
    assert len(example.splitlines()) == 10
    (tmp_path / "net.py").write_text(example)
    with Predictor(deploykit.export(f"{tmp_path}/net.py:Net", **INPUT, labels=NAMES, out=tmp_path / "b")) as predictor:
        (found,) = predictor.predict(Image.new("RGB", SIZE[::-1])).predictions
    assert (found.label, found.box) == ("dog", pytest.approx(BOX, abs=0.01))


class Distributions(nn.Module):
    """Gives each side of a box as the mean of a distribution, which a convolution with fixed weights takes."""

    def __init__(self):
        super().__init__()
        self.levels = nn.ModuleList(nn.Conv2d(3, 4 * 8 + 3, stride, stride) for stride in (8, 16, 32))
        self.mean = nn.Conv2d(8, 1, 1, bias=False)
        self.mean.weight.data = torch.arange(8.0).view(1, 8, 1, 1)

    def forward(self, images):
        sides, logits = torch.cat([level(images).flatten(2) for level in self.levels], 2).split([32, 3], 1)
        sides = self.mean(sides.unflatten(1, (4, 8)).transpose(1, 2).softmax(1))[:, 0]
        return torch.cat([8 * sides, logits.sigmoid()], 1)


def test_the_decoding_of_boxes_stays_in_float(tmp_path):
    bundle = deploykit.export(Distributions(), **INPUT, quant="ptq", keep=0.5, set=QUICK, out=tmp_path / "bundle")
    for name in ("cpu.onnx", "gpu.onnx"):
        operators = [node.op_type for node in onnx.load(bundle / name).graph.node]
        assert operators.count("QuantizeLinear") == 1  # of the image


def test_the_manuals_wrapper_finds_what_is_in_a_photo(shared, tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[3] / "docs/onnx.md").read_text(), re.DOTALL)
    names = {}
    exec(example.replace('"FastestDet.onnx"', repr(str(shared / "models/FastestDet.onnx"))), names)
    flags = INPUT | {"input_size": (352, 352), "resize_to": (352, 352), "channel_order": "bgr"}
    model = prepare_model(plan_export(build_recipe(flags=flags), Given(names["Net"]())))
    photo = Image.open(shared / "coco/images/000000297343.jpg").resize((352, 352))
    outputs = model.objective.run(model.network, [torch.tensor(np.asarray(photo)[None])])
    best = model.task.show([model.task.merge(model.task.answers(outputs))], topk=1)[0].predictions[0]
    assert (best.index, best.box) == (11, pytest.approx((0.09, 0.36, 0.39, 0.8), abs=0.06))  # COCO's stop sign

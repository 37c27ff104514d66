"""CONTRIBUTING's steps for a new task: three classes and three registries, and no other change."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import deploykit
from deploykit.common.core.outputs import OutputSpec
from deploykit.common.datasets.kinds.base import LabelKind
from deploykit.common.datasets.kinds.registry import LABEL_KINDS
from deploykit.common.tasks.base import Shown, Task
from deploykit.common.tasks.comparisons import Agreement, ExpectedLoss, RightAnswers
from deploykit.common.tasks.registry import TASKS
from deploykit.compiler.objectives import registry as objectives
from deploykit.compiler.objectives.base import Objective

SIDE = 32
INPUT = {"input_size": SIDE, "resize": SIDE, "interpolation": "bilinear", "mean": (0, 0, 0), "std": (1, 1, 1)}


def is_near(point, other):
    return point is not None and bool(np.abs(point - other).max() < 0.1)


class Points(LabelKind):
    name = "points"

    def from_table(self, table, classes):
        return np.array(table.label_cells(), np.float32)

    def targets(self, labels, framings):
        return np.array(labels)


class Spotting(Task):
    """Finds one point, as fractions of the image."""

    name, main_metric, label_kind = "spotting", "hits", "points"
    draws = True
    outputs = (OutputSpec(name="point", shape=(2,)),)

    def show(self, answers, topk):
        return [Shown(extras={"point": answer.tolist()}) for answer in answers]

    def picture_of(self, decision):
        return self.show([decision], 1)[0]

    def draw(self, canvas, result, position):
        canvas.pen.circle([SIDE * each for each in result.extras["point"]], 3, "red")

    def decide(self, answers):
        return list(answers)

    def agree(self, first, second):
        return is_near(first, second)

    def describe(self, decision, reference):
        return str(decision.round(2))

    def describe_label(self, label, names):
        return str(label)

    def metrics(self, decisions, labels):
        return {"hits": float(np.mean(list(map(is_near, decisions, labels))))}

    def by_class(self, decisions, labels):
        return {}

    def is_near_chance(self, metrics, labels):
        return metrics["hits"] < 0.3

    def compare_on_labels(self, ours, theirs, labels, their_task):
        return [RightAnswers("hits", list(map(is_near, ours, labels)), list(map(is_near, theirs, labels)))]

    def compare_without_labels(self, ours, theirs):
        return [Agreement("near points", list(map(is_near, ours, theirs)))]

    def expected_loss(self, ours, theirs):
        return ExpectedLoss.of("hits", np.abs(np.subtract(ours, theirs)).max(axis=1))


class SpottingObjective(Objective):
    output_names = ("point",)

    def distance(self, student, teacher, temperature=1):
        return (student["point"] - teacher["point"]).square().sum(dim=1)

    def supervised_loss(self, outputs, labels, smoothing=0, class_weights=None):
        return self.distance(outputs, {"point": labels})

    def margin(self, outputs):
        return outputs["point"].sum()


@pytest.fixture
def spots(tmp_path, monkeypatch):
    monkeypatch.setitem(TASKS, "spotting", Spotting)
    monkeypatch.setitem(objectives._OBJECTIVES, "spotting", SpottingObjective)
    monkeypatch.setitem(LABEL_KINDS, "points", Points())
    monkeypatch.chdir(tmp_path)
    rows = ["path,x,y"]
    for x in range(6, 30, 4):
        for y in range(6, 30, 4):
            pixels = np.zeros((SIDE, SIDE, 3), np.uint8)
            pixels[y - 2 : y + 2, x - 2 : x + 2] = 255
            Image.fromarray(pixels).save(f"{x}_{y}.png")
            rows.append(f"{x}_{y}.png,{x / SIDE},{y / SIDE}")
    Path("spots.csv").write_text("\n".join(rows))
    return "spots.csv"


def test_a_new_task_trains_exports_evaluates_and_draws(spots, cli):
    torch.manual_seed(0)
    model = nn.Sequential(nn.AvgPool2d(4), nn.Flatten(), nn.Linear(3 * 8 * 8, 2))
    settings = {"train.epochs": 30, "train.lr": 0.02}
    trained = deploykit.train(model=model, task="spotting", data=spots, val=spots, set=settings, **INPUT)
    bundle = deploykit.export(model, checkpoint=trained.checkpoint, quant="ptq", data=spots, val=spots, out="bundle")

    assert deploykit.evaluate(bundle, spots).metrics == {"hits": 1}
    assert "keeps 100.0% of float hits" in (bundle / "report.html").read_text()
    assert "data:image/jpeg" in (bundle / "report.html").read_text()
    run = cli("predict", "10_22.png", "-b", bundle, "--format", "jsonl", "--draw", "drawn")
    assert json.loads(run.out)["point"] == pytest.approx([10 / SIDE, 22 / SIDE], abs=0.05)
    red, green, _ = Image.open("drawn/10_22.jpg").getpixel((10, 22))
    assert red > green + 100

"""`train` learns each task from labels as people have them, and the export follows its checkpoint."""

import json

import pytest
import torch
from sklearn.utils.class_weight import compute_class_weight

from deploykit.common.config.training import TrainingSettings
from deploykit.common.core.classes import Classes
from deploykit.common.datasets.dataset import open_dataset
from deploykit.compiler.training.setup import class_weights
from tests.compiler.training.conftest import COLOURS

MODEL = "tests.support:TinyResNet"


def listed(path, colours, label_of):
    path.write_text("".join(f"{file},{label_of[file.parent.name]}\n" for file in sorted(colours.glob("*/*"))))
    return str(path)


def trained_metrics(cli, job, data):
    run = cli("train", job)
    assert run.status == 0, run.err
    run = cli("export", MODEL, "--checkpoint", "runs/job/best.pt")
    assert run.status == 0, run.err
    return json.loads(cli("eval", data, "--json").out)["metrics"]


def test_one_logit_learns_from_zeros_and_ones(cli, recipe, colours, tmp_path):
    data = listed(tmp_path / "red.csv", colours, {"blue": 0, "green": 0, "red": 1})
    train = {"epochs": 6, "class_weights": "balanced"}
    job = recipe(train, data=data, labels=["other", "red"], model_args={"classes": 1})
    assert trained_metrics(cli, job, data)["auc"] > 0.95


def test_tags_are_learned_from_a_list(cli, recipe, colours, tmp_path):
    data = listed(tmp_path / "tags.csv", colours, {"blue": "cold|sky", "green": "cold", "red": "warm"})
    job = recipe({"epochs": 6}, data=data, val=data, labels=["cold", "warm", "sky"], task="multilabel")
    assert trained_metrics(cli, job, data)["map"] > 0.95


def test_the_pk_sampler_and_the_triplet_loss_bring_a_class_together(cli, recipe, colours):
    train = {"epochs": 6, "sampler": "pk", "classes_per_batch": 3, "batch_size": 12}
    job = recipe(train, labels=None, task="embedding", model_args={"classes": 8, "named": False})
    assert trained_metrics(cli, job, colours)["recall_at_1"] > 0.95
    curves = json.loads(torch.load("runs/job/last.pt", weights_only=True)["header"])["curves"]
    assert curves["held-out loss"][-1][1] < curves["held-out loss"][0][1] / 2


def test_a_setting_that_the_loss_cannot_follow_is_refused(cli, recipe):
    job = recipe({"mixup": 0.4}, labels=None, task="embedding", model_args={"classes": 8, "named": False})
    assert "cannot follow train.mixup" in cli("train", job).err


def test_balanced_class_weights_are_scikit_learns(colours):
    data = open_dataset(colours, Classes(labels=COLOURS))
    expected = compute_class_weight("balanced", classes=torch.arange(3).numpy(), y=data.labels)
    assert class_weights(TrainingSettings(class_weights="balanced"), 3, data).tolist() == pytest.approx(expected)

"""What an export takes a model's outputs to mean. The expected scores are PyTorch's own."""

import numpy as np
import pytest
import torch
from torch import nn

from deploykit import UsageError
from deploykit.common.config.recipes import build_recipe
from deploykit.common.tasks.classification import Classification
from deploykit.common.tasks.embedding import Embedding
from deploykit.common.tasks.registry import TASKS
from deploykit.compiler.meaning.prepared import prepare_model
from deploykit.compiler.objectives import registry
from deploykit.compiler.objectives.base import as_arrays
from deploykit.compiler.objectives.classification import ClassificationObjective
from deploykit.compiler.objectives.embedding import EmbeddingObjective
from deploykit.compiler.objectives.heads import tensor_at
from deploykit.compiler.planning.plan import Given, plan_export
from tests.support import leaves

SMALL = {"input_size": (32, 32), "resize": 32, "interpolation": "bilinear", "mean": [0.5] * 3, "std": [0.25] * 3}


class Net(nn.Module):
    """`ending` makes what is returned of the features and the logits."""

    def __init__(self, width, ending):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.fc, self.ending = nn.Conv2d(3, 8, 3, 2), nn.Linear(8, width), ending

    def forward(self, x):
        features = self.conv(x).relu().mean((2, 3))
        return self.ending(features, 8 * self.fc(features))


def prepared(module, **flags):
    return prepare_model(plan_export(build_recipe(flags=SMALL | flags), Given(module)))


def both_classes(_, logits):
    return torch.cat([1 - logits.sigmoid(), logits.sigmoid()], dim=1)


def softmax(_, logits):
    return logits.softmax(1)


def sigmoid(_, logits):
    return logits.sigmoid()


def bare(_, logits):
    return logits


@pytest.mark.parametrize(
    ("width", "ending", "flags", "task", "expected"),
    [
        (1, bare, {}, "binary", both_classes),
        (1, lambda _, logits: logits[:, 0], {}, "binary", both_classes),
        (1, sigmoid, {}, "binary", both_classes),
        (2, bare, {"task": "binary"}, "binary", softmax),
        (5, softmax, {}, "classification", softmax),
        (5, lambda _, logits: logits.log_softmax(1), {}, "classification", softmax),
        (5, sigmoid, {}, "multilabel", sigmoid),
        (5, bare, {"task": "multilabel"}, "multilabel", sigmoid),
        (5, lambda features, logits: (features, logits), {}, "classification", softmax),
        (5, lambda features, logits: {"a": -logits, "b": logits}, {"head": "b"}, "classification", softmax),
        (5, lambda features, logits: (-logits, logits), {"head": "1"}, "classification", softmax),
        (5, lambda features, logits: (logits, features), {"task": "embedding"}, "embedding", lambda own, _: own),
    ],
)
@torch.no_grad()
def test_the_scores_are_those_of_pytorch(width, ending, flags, task, expected):
    model = prepared(Net(width, ending), **flags)
    assert model.task.name == task
    pixels = leaves(3)
    answers = model.task.answers(as_arrays(model.objective.named(model.network(torch.tensor(pixels)))))
    wanted = Net(width, expected)(torch.tensor(model.preprocessing.normalise(pixels)))
    np.testing.assert_allclose(answers, wanted, atol=1e-5)


def test_an_output_that_is_left_out_is_named(caplog):
    prepared(Net(5, lambda features, logits: (features, logits)))
    assert "only 1 of shape (N, 5) is exported; `head` chooses another of 0 of shape (N, 8)" in caplog.text


@pytest.mark.parametrize("name", ["resnet18", "torchvision:resnet18", "timm.models.resnet:resnet18"])
def test_a_model_without_a_head_gives_embeddings(name):
    flags = {"model": name, "num_classes": 0, "pretrained": False, "allow_random_weights": True}
    task = prepare_model(plan_export(build_recipe(flags=flags))).task
    assert task.name == "embedding"
    assert task.outputs[0].shape == (512,)


@pytest.mark.parametrize(
    ("width", "ending", "flags", "message", "advised"),
    [
        (5, bare, {"task": "binary"}, "needs one output or two, and the model has 5", {"task": "multilabel"}),
        (5, softmax, {"task": "multilabel"}, "ends in a softmax", {"task": "classification"}),
        (5, lambda *both: both, {"head": "logits"}, r"no output 'logits'.*1 of shape \(N, 5\)", {"head": "1"}),
        (1, bare, {"labels": ["a", "b", "c"]}, "name the negative, then the positive", {"labels": ["ok", "bad"]}),
        (5, bare, {"task": "embedding", "labels": list("abcde")}, "leave out `labels`", {"task": "embedding"}),
        (1, bare, {"task": "classification"}, "whose softmax is always 1", {"task": "binary"}),
        (5, bare, {"head": "logits"}, "leave out `head`", {}),
        (5, bare, {"threshold": 0.3}, "A threshold is for binary, multilabel", {}),
    ],
)
def test_what_does_not_fit_is_refused_with_advice_that_works(width, ending, flags, message, advised):
    with pytest.raises(UsageError, match=message):
        prepared(Net(width, ending), **flags)
    assert prepared(Net(width, ending), **advised).task.meaning.width == width


class AnyShape(EmbeddingObjective):
    def outputs_of(self, returned):
        return tensor_at(returned, self.head)


@pytest.fixture
def add_task(monkeypatch):
    def add(task=Embedding, objective=AnyShape):
        monkeypatch.setitem(TASKS, "mine", type("Mine", (task,), {"name": "mine"}))
        monkeypatch.setitem(registry._OBJECTIVES, "mine", objective)

    return add


@pytest.mark.parametrize(
    ("width", "ending", "flags", "labels", "places"),
    [
        (1, bare, {"quant": "ptq"}, ("0",), ()),
        (2, sigmoid, {"labels": ["yaw", "pitch"]}, ("yaw", "pitch"), ()),
        (6, lambda _, values: values.view(-1, 3, 2), {}, ("0", "1", "2"), (2,)),
    ],
)
def test_a_new_task_takes_its_output_as_it_is(add_task, caplog, width, ending, flags, labels, places):
    add_task()
    model = prepared(Net(width, ending), task="Mine", **flags)
    meaning = model.task.meaning
    assert (model.task.name, type(model.objective), model.classes.labels) == ("mine", AnyShape, labels)
    assert (meaning.width, meaning.locations, meaning.score, meaning.final_activation) == (
        len(labels),
        places,
        "none",
        None,
    )
    assert "class names" not in caplog.text


def test_a_new_task_that_scores_classes_gets_a_softmax_unless_the_model_has_one(add_task):
    add_task(Classification, ClassificationObjective)
    meanings = [prepared(Net(5, ending), task="mine").task.meaning for ending in (bare, softmax)]
    assert [(each.score, each.final_activation) for each in meanings] == [("softmax", None), ("none", "softmax")]


def test_a_new_task_is_a_choice_of_the_flag(add_task, cli):
    add_task()
    assert "regression, mine." in " ".join(cli("export", "--help").out.split())
    assert "regression, mine." in cli("export", "--task", "yours").err

"""A search on the inputs that the model was trained on must not take its perfect score at face value."""

import numpy as np
import pytest
import torch
from torch import nn

from deploykit.common.bundle.measurements import Accuracy, Estimate
from deploykit.compiler.accelerate.exploring import explore
from tests.compiler.meaning.test_meaning import prepared
from tests.support import leaves

COUNT = 60


@pytest.fixture(scope="module")
@torch.no_grad()
def memorised(tmp_path_factory):
    """A model whose head has learned random labels by heart, and those inputs."""
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 32, 3, 2), nn.ReLU(), nn.Conv2d(32, 256, 3, 2), nn.ReLU()]
    body = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    pixels, labels = leaves(COUNT), np.random.default_rng(0).integers(0, 3, COUNT)
    features = body(torch.tensor(pixels).permute(0, 3, 1, 2) / 255 * 4 - 2)
    head = nn.Linear(256, 3, bias=False)
    head.weight.copy_((features.double().pinverse() @ (5 * torch.eye(3).double()[labels])).T)
    model = prepared(body.append(head), labels=["a", "b", "c"])
    path = tmp_path_factory.mktemp("memorised") / "train.npz"
    np.savez(path, images=pixels, labels=labels)
    return model, model.open_labelled(path)


@pytest.mark.parametrize(("top1_on_new_inputs", "least", "most"), [(1.0, 1.0, 1.0), (0.35, 0.1, 0.6)])
def test_the_reference_scores_about_what_the_model_scores_on_new_inputs(memorised, top1_on_new_inputs, least, most):
    model, data = memorised
    gate = Estimate(kind="kept", measure="top-1 kept", value=1, interval=(1, 1), wanted=0.99)
    measured = {"count": 100, "runtime": "openvino", "precision": "int8", "top1_agreement": 1, "gate": gate}
    plain = Accuracy(**measured, float_metrics={"top1": top1_on_new_inputs})
    search = explore(model, data, plain, network_seconds=1, keep=0.5, seconds=600).search
    assert least <= model.task.metrics(search.reference, search.labels)["top1"] <= most

"""Capturing and tracing alone, without the rest of an export."""

import logging

import pytest
import torch
from torch import nn

from deploykit.compiler.graphs.capture import capture, example_input
from deploykit.compiler.graphs.torch_files import write_torchscript
from tests.support import SPEC, need


@pytest.mark.parametrize(
    "squeeze",
    [lambda x: x.squeeze(1, 2), lambda x: x.squeeze(axis=2), lambda x: torch.squeeze(input=x, dim=(1, 2))],
    ids=["several axes", "numpy's keyword", "keywords"],
)
def test_every_way_to_name_the_axes_of_a_squeeze_is_captured(squeeze):
    class Squeezes(nn.Module):
        def forward(self, pixels):
            return squeeze(pixels[:, :1, :1])

    pixels = example_input(SPEC)
    assert capture(Squeezes(), SPEC).module()(pixels).shape == Squeezes()(pixels).shape


def test_tracing_a_model_of_transformers_does_not_warn_of_its_loss(tmp_path, monkeypatch, caplog):
    need("transformers", "hf")
    import transformers

    class Backbone(transformers.PreTrainedModel):
        """Like the inner model of a DETR, it has a name from which transformers can tell no loss."""

        def forward(self, pixels):
            return pixels.float()

    model, logger = Backbone(transformers.PretrainedConfig()), logging.getLogger("transformers")
    model.layer = nn.Linear(1, 1)  # it takes its device from its first parameter
    logger.warning_once.cache_clear()
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    write_torchscript(model, SPEC, tmp_path / "traced.pt")
    assert "loss_type" not in caplog.text

"""Capturing and tracing alone, without the rest of an export."""

import inspect
import logging

import pytest
import torch
from torch import nn
from torch.export import ExportedProgram

from deploykit.common.host.libraries import import_torchscript
from deploykit.compiler.graphs.capture import capture, example_input, to_onnx
from deploykit.compiler.graphs.tensorrt_rules import problems
from deploykit.compiler.graphs.torch_files import write_torchscript
from deploykit.errors import GateError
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


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, pixels):
        return self.function(pixels.float())


def test_the_length_of_a_batch_stays_free(tmp_path):
    model = Calls(lambda x: x.reshape(len(x), -1) * len(x[0]))
    pixels = torch.ones(3, *SPEC.shape, dtype=torch.uint8)
    write_torchscript(model, SPEC, tmp_path / "traced.pt")
    for graph in (capture(model, SPEC).module(), import_torchscript().load(tmp_path / "traced.pt")):
        assert torch.equal(graph(pixels), model(pixels))
    assert inspect.isbuiltin(len)


@pytest.mark.parametrize(
    ("function", "line"),
    [
        (lambda x: x.reshape(int(x.shape[0]), -1), "int"),
        (lambda x: torch.stack([x[row] for row in range(len(x))]), "range"),
        (lambda x: x + torch.ones(2, 1, 1, 1), "ones"),
    ],
)
def test_the_line_that_fixes_the_batch_is_named(function, line):
    with pytest.raises(GateError, match=rf"fixes its batch size at .*test_capture.py, line \d+ \(`.*{line}\("):
        capture(Calls(function), SPEC)


def test_an_assertion_on_a_tensor_is_left_out_of_the_graph():
    def checked(x):
        torch._check_tensor_all(x >= 0)
        return x.flatten(1)

    assert "GreaterOrEqual" not in {node.op_type for node in to_onnx(capture(Calls(checked), SPEC), ["logits"]).graph}


def test_a_large_constant_that_is_computed_in_float64_leaves_none_for_tensorrt():
    model = Calls(lambda x: x.mean((1, 2, 3))[:, None] + torch.arange(20_000, dtype=torch.float64).sin().float())
    assert not list(problems(to_onnx(capture(model, SPEC), ["logits"])))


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


@pytest.mark.parametrize(("function", "traces"), [(torch.relu, 0), (torch.special.expit, 1)])
def test_the_exporter_traces_again_only_to_decompose_and_leaves_the_program_as_it_was(function, traces, monkeypatch):
    program = capture(Calls(lambda x: function(x) * x.int()), SPEC)  # the exporter adds a cast for that product
    before, tables = str(program.graph), []
    decompose = ExportedProgram.run_decompositions
    monkeypatch.setattr(
        ExportedProgram, "run_decompositions", lambda own, table: tables.append(table) or decompose(own, table)
    )
    to_onnx(program, ["values"])
    assert (len(tables), str(program.graph)) == (traces, before)

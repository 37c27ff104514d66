"""The `torch` runtime on a CPU, with its float16 and its recordings. `test_contract.py` also runs it on a GPU."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import deploykit
from deploykit import Predictor
from deploykit.common.bundle.reader import Bundle, record_of
from deploykit.common.bundle.writer import write_manifest
from deploykit.common.host.machine import CPU
from deploykit.runtime.engines.base import padded_size
from deploykit.runtime.engines.torch import TorchRuntime
from deploykit.runtime.engines.torch_modules import forward_of, load_module
from deploykit.runtime.engines.torch_replay import PlainCalls, Replayer
from tests.support import PREPROCESSING, TinyResNet, leaves, logit_error, settled, tiny_model

PIXELS = leaves(9, start=900)


def eager(model, pixels):
    return model(torch.tensor(PREPROCESSING.normalise(pixels))).detach().numpy()


class Awkward(TinyResNet):
    """It names float32, makes a tensor, and takes a view across its channels."""

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(32 * 6, 10)
        self.offset = torch.linspace(0, 1, 32)

    def forward(self, x):
        x = self.block2(self.block1(self.stem(x.float() + self.offset + torch.ones(32, dtype=torch.float32))))
        return self.fc(x.view(x.shape[0], -1)[:, : 32 * 6])


def test_sizes_are_padded_to_a_few():
    assert [padded_size(rows, 12) for rows in range(1, 13)] == [1, 2, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12]


@pytest.mark.parametrize("name", ["program", "torchscript_half"])
def test_both_float16_graphs_compute_the_model_in_float16_and_channels_last(fp16_bundle, name):
    engine = TorchRuntime(Bundle.open(fp16_bundle).graph(name), CPU)
    for count in (1, 3):
        assert logit_error(engine.run(PIXELS[:count])["logits"], eager(tiny_model(), PIXELS[:count])) < 0.02
    weights = [weight for weight in engine._load().parameters() if weight.shape[1:] == (16, 3, 3)]
    assert {weight.dtype for weight in weights} == {torch.float16}
    assert all(weight.is_contiguous(memory_format=torch.channels_last) for weight in weights)


def test_a_model_with_its_own_types_tensors_and_views_runs_from_every_graph(tmp_path):
    model = settled(Awkward())
    bundle = Bundle.open(deploykit.export(model, quant="fp16", device="cpu", out=tmp_path / "b"))
    for name, limit in (("torchscript", 1e-4), ("torchscript_half", 0.02)):
        assert logit_error(TorchRuntime(bundle.graph(name), CPU).run(PIXELS)["logits"], eager(model, PIXELS)) < limit


class LikeCuda(PlainCalls):
    """Stands in for the device. As on a GPU, every recording writes to the same memory."""

    def __init__(self):
        self.recorded, self.shared_output = 0, torch.zeros(4, 10)

    def record(self, run):
        self.recorded += 1

        def replay():
            (logits,) = run()
            return [self.shared_output[: len(logits)].copy_(logits)]

        return replay


def test_each_size_is_recorded_once_and_no_call_sees_anothers_outputs(float_bundle):
    graph, calls = Bundle.open(float_bundle).graph("torchscript"), LikeCuda()
    replayer = Replayer(forward_of(load_module(graph, "cpu")), graph, calls, lanes=2)
    batches = [PIXELS[start % 5 :][: start % 4 + 1] for start in range(60)]
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(replayer.infer, batches))
    model = tiny_model()
    for batch, (logits,) in zip(batches, answers, strict=True):
        np.testing.assert_allclose(logits, eager(model, batch), atol=1e-3)
    assert calls.recorded == 3


def test_a_program_that_this_torch_cannot_read_gives_way_to_torchscript_with_a_notice(tmp_path, caplog):
    folder = deploykit.export(tiny_model(), target="gpu", device="cpu", out=tmp_path / "b")
    manifest = Bundle.open(folder).manifest
    assert manifest.input.max_batch == 128
    shutil.copy(folder / "probes.npz", folder / "program.pt2")
    files = manifest.files | {"program.pt2": record_of(folder / "program.pt2")}
    write_manifest(folder, manifest.model_copy(update={"files": files}))
    with Predictor(folder, runtime="torch", device="cpu") as predictor:
        assert logit_error(predictor.logits(PIXELS), eager(tiny_model(), PIXELS)) < 1e-4
    assert "cannot read its exported program" in caplog.text


@pytest.mark.gpu
def test_on_a_gpu_every_size_is_a_cuda_graph_in_float16(fp16_bundle, caplog):
    with Predictor(fp16_bundle, runtime="torch", frontend="cpu", device="cuda:0") as predictor:
        assert predictor.precision == "float16"
        for count in (4, 1, 2, 3, 4):
            assert logit_error(predictor.logits(PIXELS[:count]), eager(tiny_model(), PIXELS[:count])) < 0.02
    assert "cannot be a CUDA graph" not in caplog.text

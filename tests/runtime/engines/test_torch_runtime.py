"""The `torch` runtime on a CPU, with its float16 and its recordings. `test_contract.py` also runs it on a GPU."""

import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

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
from deploykit.runtime.engines.torch_modules import forward_of, load_module, weights_of
from deploykit.runtime.engines.torch_replay import CudaCalls, PlainCalls, Replayer
from tests.support import PREPROCESSING, TinyResNet, leaves, logit_error, settled, tiny_model

PIXELS = leaves(9, start=900)


def eager(model, pixels):
    return model(torch.tensor(PREPROCESSING.normalise(pixels))).detach().numpy()


class Awkward(TinyResNet):
    """It names float32, makes tensors, computes with sizes, takes a view across its channels, and has variances
    beyond float16, of which one cannot be folded."""

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(32 * 6, 10)
        self.offset = torch.linspace(0, 1, 32)
        self.stem[0].weight.data *= 1000
        self.norm = nn.BatchNorm2d(32)

    def forward(self, x):
        x = self.block2(self.block1(self.stem(x.float() + self.offset + torch.ones(32, dtype=torch.float32))))
        rows, channels, height, width = x.size()
        x = x.view(rows, 2, channels // 2, height, width).transpose(1, 2).reshape(x.shape)  # as a ShuffleNet does
        x = self.norm(x * 600) + torch.arange(width, device=x.device) + torch.ones(width).to(x.device)
        return self.fc(x.view(x.shape[0], -1)[:, : 32 * 6])


def test_sizes_are_padded_to_a_few():
    assert [padded_size(rows, 12) for rows in range(1, 13)] == [1, 2, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12]


@pytest.mark.parametrize("name", ["program", "torchscript_half"])
def test_both_float16_graphs_compute_the_model_in_float16_and_channels_last(fp16_bundle, name):
    engine = TorchRuntime(Bundle.open(fp16_bundle).graph(name), CPU)
    for count in (1, 3):
        assert logit_error(engine.run(PIXELS[:count])["logits"], eager(tiny_model(), PIXELS[:count])) < 0.02
    weights = [weight for weight in weights_of(engine._load()) if weight.shape[1:] == (16, 3, 3)]
    assert {weight.dtype for weight in weights} == {torch.float16}
    assert all(weight.is_contiguous(memory_format=torch.channels_last) for weight in weights)


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    torch.manual_seed(0)
    model, out = settled(Awkward()), tmp_path_factory.mktemp("awkward") / "b"
    assert min(norm.running_var.max() for norm in (model.stem[1], model.norm)) > torch.finfo(torch.float16).max
    return model, Bundle.open(deploykit.export(model, quant="fp16", target="gpu", max_batch=4, device="cpu", out=out))


@pytest.mark.parametrize(("name", "limit"), [("torchscript", 1e-4), ("torchscript_half", 0.02), ("program", 0.02)])
def test_an_awkward_model_runs_from_every_graph(awkward, name, limit):
    model, bundle = awkward
    engine = TorchRuntime(bundle.graph(name), CPU)
    assert engine.precision == ("float32" if name == "torchscript" else "float16")
    assert logit_error(engine.run(PIXELS)["logits"], eager(model, PIXELS)) < limit


@pytest.mark.parametrize("name", ["torchscript", "torchscript_half", "program"])
def test_tensors_follow_a_graph_to_its_device_and_sizes_stay_on_the_host(awkward, name):
    """The meta device stands in for a GPU: it refuses to mix with the CPU, and has no value to wait for."""
    (logits,) = forward_of(load_module(awkward[1].graph(name), "meta"))(torch.tensor(PIXELS).to("meta"))
    assert (logits.is_meta, logits.shape) == (True, (9, 10))


def test_a_network_that_waits_for_the_gpu_is_never_captured(caplog):
    """`torch.cuda` is stood in for, with its real signatures."""
    with mock.patch.object(torch, "cuda", mock.create_autospec(torch.cuda)) as cuda:
        calls = CudaCalls(0)
        assert calls.record(list) is not list

        def waits():
            if cuda.set_sync_debug_mode.call_args == mock.call("warn"):
                warnings.warn("called a synchronizing CUDA operation", stacklevel=1)

        assert [calls.record(waits) for _ in range(3)] == [waits] * 3
    assert (cuda.graph.call_count, cuda.synchronize.call_count) == (1, 0)
    assert caplog.text.count("makes the host wait") == 1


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
    replayer = Replayer(forward_of(load_module(graph, "cpu")), graph.input, calls)
    batches = [PIXELS[start % 5 :][: start % 4 + 1] for start in range(60)]
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda batch: replayer.infer(batch, slice(1)), batches))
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

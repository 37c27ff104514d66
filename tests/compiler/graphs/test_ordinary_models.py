"""Models as people write them, and files that they take for a model."""

import os
import re

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune
from torchvision import transforms

import deploykit
from deploykit import GateError, ModelError, Predictor, UnavailableError
from deploykit.common.bundle.reader import Bundle
from deploykit.runtime.engines.onnxruntime import OnnxRuntime
from deploykit.runtime.engines.openvino import OpenVinoRuntime
from tests.support import PREPROCESSING, QUICK, leaves, logit_error, need, tiny_model

SETTINGS = {"input_size": 32, "mean": PREPROCESSING.mean, "std": PREPROCESSING.std, "device": "cpu"}


class Net(nn.Module):
    def __init__(self, between=nn.Identity(), pool=lambda x: x.mean((2, 3)), **convolution):  # noqa: B008
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.fc = nn.Conv2d(3, 8, 3, 2, **convolution), nn.Linear(8, 10)
        self.between, self.pool = between, pool

    def forward(self, x):
        return self.fc(self.pool(self.between(self.conv(x))))


class Habits(Net):
    """Each of these once kept a model from being exported."""

    def __init__(self):
        super().__init__(padding=(1, 2), padding_mode="circular")
        self.resize = transforms.Resize((20, 26), transforms.InterpolationMode.BICUBIC)
        self.normalize = transforms.Normalize([0.1] * 3, [2.0] * 3)
        self.register_buffer("has_gain", torch.tensor(True))
        self.register_buffer("gain", torch.tensor(2.0))
        nn.utils.weight_norm(self.fc)
        prune.l1_unstructured(self.conv, "weight", 0.3)

    def forward(self, x):
        x = self.conv(self.normalize(self.resize(x))).relu()
        x = functional.adaptive_avg_pool3d(x[:, :, None], (1, 7, None))[:, :, 0]
        x = x.view(x.data.size(0), *x.data.size()[1:])
        rows = torch.zeros_like(x[..., :-1], dtype=torch.long) + torch.arange(6, -1, -1)[:, None]
        x = x[..., :-1].gather(2, rows)
        if self.has_gain:
            x = x * self.gain.item()
        x = functional.adaptive_avg_pool2d(functional.adaptive_max_pool2d(x, (3, 5)), 1)
        return self.fc(x.squeeze().squeeze(0)).log_softmax(dim=1)


def eager(model, pixels):
    return model(torch.tensor(PREPROCESSING.normalise(pixels))).detach().numpy()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("quant", ["none", "pact"])
def test_ordinary_habits_give_a_bundle_that_runs_on_every_engine_and_on_one_input(tmp_path, quant):
    model = Habits()
    bundle = deploykit.export(model, quant=quant, set=QUICK, out=tmp_path / "b", **SETTINGS)
    for runtime in ("openvino", "onnxruntime", "torchscript"):
        with Predictor(bundle, runtime=runtime, device="cpu", precision="float32") as predictor:
            assert predictor.logits(leaves(1)) == pytest.approx(eager(model, leaves(2))[:1], abs=1e-4)


class Rotary(nn.Module):
    """Turns pairs of channels as complex numbers, as a rotary position embedding does."""

    def forward(self, x):
        pairs = torch.view_as_complex(x.flatten(2).transpose(1, 2).contiguous().unflatten(2, (4, 2)))
        turns = torch.polar(torch.ones(4), torch.arange(4.0))
        return torch.view_as_real(pairs * turns.view(1, 1, 4)).flatten(2)


def test_complex_numbers_go_through_int8(tmp_path):
    model = Net(Rotary(), pool=lambda x: x.mean(1))
    bundle = deploykit.export(model, quant="ptq", set=QUICK, out=tmp_path / "b", **SETTINGS)
    with Predictor(bundle, device="cpu", precision="int8") as predictor:
        assert predictor.logits(leaves(2)) == pytest.approx(eager(model, leaves(2)), abs=0.05)


def test_a_branch_on_data_that_went_through_a_buffer_is_still_refused(tmp_path):
    def pool(x):
        seen = torch.zeros(1)
        seen[0] = x.mean()
        return x.mean((2, 3)) * (1 if seen[:1] > 0 else -1)

    with pytest.raises(GateError, match="branches on its data"):
        deploykit.export(Net(pool=pool), out=tmp_path / "b", **SETTINGS)


def test_an_operator_that_onnx_lacks_is_named(tmp_path):
    with pytest.raises(ModelError, match=r"uses aten\.kthvalue, which PyTorch's ONNX exporter lacks"):
        deploykit.export(Net(pool=lambda x: x.flatten(2).kthvalue(3).values), out=tmp_path / "b", **SETTINGS)


def test_an_engine_that_lacks_an_operator_is_left_out_by_name(tmp_path, monkeypatch, photos):
    """OpenVINO really lacks this padding, once it is no longer rewritten."""
    monkeypatch.delitem(deploykit.compiler.graphs.plain_operators._REWRITES, functional.pad)
    model = Net(padding=1, padding_mode="circular")
    manifest = Bundle.open(deploykit.export(model, val=photos, out=tmp_path / "b", **SETTINGS)).manifest
    (left_out,) = [check for check in manifest.checks if "openvino" in check.stage]
    assert left_out.verdict == "skipped"
    assert re.search(r"cannot convert these operators of float\.onnx: .*Pad", left_out.note)
    assert manifest.accuracy.runtime == Predictor(tmp_path / "b", device="cpu").runtime == "onnxruntime"


def test_a_model_that_torchscript_cannot_trace_gets_a_bundle_without_it(tmp_path, caplog):
    def only_eagerly(x):
        assert not torch.jit.is_tracing()
        return x.mean((2, 3))

    bundle = deploykit.export(Net(pool=only_eagerly), out=tmp_path / "b", **SETTINGS)
    assert "The bundle has no torchscript.pt: the model cannot be traced at" in caplog.text
    with pytest.raises(UnavailableError, match="holds no graph for torchscript; choose another `runtime`"):
        Predictor(bundle, runtime="torchscript")


def test_a_trace_that_fixes_its_batch_is_left_out_with_its_cause(tmp_path, caplog):
    def pool(x):
        return x.view(int(x.size(0)) if torch.jit.is_tracing() else x.size(0), 8, 225).mean(2)

    assert not (deploykit.export(Net(pool=pool), out=tmp_path / "b", **SETTINGS) / "torchscript.pt").exists()
    assert "shape '[2, 8, 225]' is invalid" in caplog.text


def test_an_embedding_layer_does_not_clash_with_the_name_of_the_output(tmp_path):
    class Placed(Net):
        def __init__(self):
            super().__init__()
            self.places = nn.Embedding(2048, 10)

        def forward(self, x):
            return super().forward(x) + self.places(torch.arange(4)).mean(0)

    bundle = deploykit.export(Placed(), task="embedding", out=tmp_path / "b", **SETTINGS)
    onnx.checker.check_model(bundle / "float.onnx", full_check=True)


def test_a_graph_that_no_engine_loads_fails_the_export(tmp_path, monkeypatch):
    def refuse(*_):
        raise UnavailableError("it lacks an operator")

    for runtime in (OpenVinoRuntime, OnnxRuntime):
        monkeypatch.setattr(runtime, "__init__", refuse)
    with pytest.raises(GateError, match="it lacks an operator"):
        deploykit.export(Net(), out=tmp_path / "b", **SETTINGS)


def cubed_mean(x):
    return (x * 60).clamp(min=1e-2).pow(3).mean((2, 3)).pow(1 / 3)


def loud_layer():
    """The large values come out of one quantized layer and go into the next."""
    model = Net(between=nn.Sequential(nn.ReLU(), nn.Conv2d(8, 8, 1)))
    with torch.no_grad():
        model.between[1].weight *= 1e6
        model.fc.weight /= 1e6
    return model


@pytest.mark.parametrize("quant", ["fp16", "ptq"])
@pytest.mark.parametrize("make", [lambda: Net(pool=cubed_mean), loud_layer], ids=["cubed", "loud"])
def test_what_float16_cannot_hold_stays_in_float32(tmp_path, make, quant):
    """ONNX's reference evaluator really computes in float16, where ONNX Runtime's CPU provider does not."""
    model, pixels = make(), leaves(2)
    assert not make().half()(torch.tensor(PREPROCESSING.normalise(pixels)).half()).isfinite().all()
    bundle = deploykit.export(model, quant=quant, target="gpu", set=QUICK, out=tmp_path / "b", **SETTINGS)
    graph = onnx.load(bundle / "gpu.onnx")
    (logits,) = ReferenceEvaluator(graph).run(None, {"pixels": pixels})
    assert logit_error(logits, eager(model, pixels)) < 0.05
    assert onnx.TensorProto.FLOAT16 in {value.type.tensor_type.elem_type for value in graph.graph.value_info}
    assert Bundle.open(bundle).manifest.graphs["program"].precision == "float32"

    need("tensorrt_rtx", "tensorrt-rtx")
    from deploykit.runtime.engines.tensorrt_build import build_engine

    assert build_engine(__import__("tensorrt_rtx"), bundle / "gpu.onnx", Bundle.open(bundle).manifest.input, None).plan


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model.onnx"], "There is no model file model.onnx"),
        (["{bundle}/torchscript.pt"], "is a TorchScript program"),
        (["{bundle}/program.pt2"], "is a program of torch.export"),
        (["{bundle}"], "is a folder; write hf:"),
        (["last.pt"], "last.pt names a file, and not a model"),
        (["net.py"], "as in net.py:Net"),
        (["job.yaml"], "give it as --recipe job.yaml"),
        (["resnet18", "--checkpoint", "{bundle}/float.onnx"], "is an ONNX graph, not a checkpoint"),
        (["resnet18", "--checkpoint", "{bundle}/torchscript.pt"], "is a TorchScript program, not a checkpoint"),
    ],
)
def test_a_file_in_place_of_a_model_is_called_what_it_is(cli, fp16_bundle, arguments, message):
    assert message in cli("export", *(word.format(bundle=fp16_bundle) for word in arguments)).err


def test_names_that_are_not_utf8_export(cli, tmp_path):
    name = os.fsdecode(b"caf\xe9")
    torch.save(tiny_model().state_dict(), f"{name}.pt")
    os.mkdir(name)  # noqa: PTH102
    np.savez(f"{name}/val.npz", images=leaves(4))
    flags = ("--checkpoint", f"{name}.pt", "--val", f"{name}/val.npz", "-o", f"{name}/out")
    run = cli("export", "tests.support:TinyResNet", *flags)
    assert run.status == 0, run.err
    assert Bundle.open(f"{name}/out").manifest.model.weights[0].source == r"caf\xe9.pt"
    assert cli("verify", "-b", f"{name}/out").status == 0

"""`prepare_qat` gives a module that trains in any loop, and exports as it is."""

import copy
import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from timm.utils import ModelEmaV2
from torch import distributed, nn

import deploykit
from deploykit import GateError, ModelError, Predictor, UsageError
from deploykit.common.bundle.reader import Bundle
from tests.support import tiny_model


@pytest.fixture(scope="module")
def calibrated(normalised):
    return deploykit.prepare_qat(tiny_model(), data=normalised, bits=4, set={"gate.kept": 0.98})


@pytest.fixture
def model(calibrated):
    return copy.deepcopy(calibrated)


def fit(model, images, wanted, steps):
    optimizer = torch.optim.Adam(model.parameters(), 2e-4)
    model.train()
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(images), wanted).backward()
        optimizer.step()
    return model.eval()


@torch.no_grad()
def error(model, images, wanted):
    return float((model.eval()(images) - wanted).norm() / wanted.norm())


def test_training_helps_and_the_engine_computes_what_the_module_does(
    model, tmp_path, normalised, pixels, logits, labels
):
    before = error(model, normalised, logits)
    assert error(fit(model, normalised, logits, 40), normalised, logits) < 0.8 * before
    bundle = deploykit.export(model, val=(normalised, labels), keep=0.1, resize=40, out=tmp_path / "bundle")
    with Predictor(bundle, runtime="onnxruntime") as predictor:
        assert error(model, normalised, torch.from_numpy(predictor.logits(pixels))) < 0.2 * before
    with Predictor(bundle, precision="float32") as predictor:
        np.testing.assert_allclose(predictor.logits(pixels), logits, atol=1e-3)
    manifest = Bundle.open(bundle).manifest
    assert manifest.accuracy.float_metrics["top1"] == 0.75
    assert manifest.preprocessing.resize == (40, 40)


def test_a_module_that_training_ruined_fails_against_the_weights_that_it_started_from(
    model, tmp_path, normalised, logits
):
    with torch.no_grad():
        next(tensor for name, tensor in model.named_parameters() if name.endswith("fc.weight")).neg_()
    with pytest.raises(GateError, match="accuracy gate failed") as raised:
        deploykit.export(model, val=(normalised, logits.argmax(1)), out=tmp_path / "bundle", set={"gate.repair": False})
    assert "wanted 98.0%" in str(raised.value)  # the export's field of `gate` leaves that of prepare_qat in place


def test_a_copy_keeps_its_own_thresholds_above_zero(model, normalised):
    thresholds = [tensor for name, tensor in model.named_parameters() if name.endswith(".high")]
    with torch.no_grad():
        for threshold in thresholds:
            threshold.fill_(-1)
        model(normalised[:2])
    assert min(thresholds) > 0


def test_batch_norm_is_frozen_by_default(model, normalised):
    start = copy.deepcopy(model.state_dict())
    model.train()(normalised)
    torch.testing.assert_close(model.state_dict(), start)


@pytest.mark.parametrize("settings", [{"freeze_norms": False}, {"bits": 3}])
def test_a_live_batch_norm_learns_in_training_mode_only(normalised, settings):
    source = tiny_model().train()
    model = deploykit.prepare_qat(source, data=normalised, **settings)
    assert model.training
    assert source.training
    start = copy.deepcopy(model.state_dict())
    model.eval()(normalised)
    assert all(torch.equal(start[key], tensor) for key, tensor in model.state_dict().items())
    model.train()(normalised)
    assert not all(torch.equal(start[key], tensor) for key, tensor in model.state_dict().items())


def test_a_state_dict_restores_a_module_that_was_calibrated_on_other_data(model, tmp_path, normalised, logits):
    torch.save(fit(model, normalised, logits, 3).state_dict(), tmp_path / "state.pt")
    other = deploykit.prepare_qat(tiny_model(), data=normalised[:8], bits=4).eval()
    other.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    assert torch.equal(other(normalised), model(normalised))


def test_a_state_of_other_bits_or_other_float_weights_is_refused(model, tmp_path, normalised):
    with pytest.raises(ModelError, match="another network, input size, bit width or target"):
        deploykit.prepare_qat(tiny_model(), data=normalised[:8], bits=8).load_state_dict(model.state_dict())
    other = deploykit.prepare_qat(tiny_model(seed=1), data=normalised[:8], bits=4)
    other.load_state_dict(model.state_dict())
    with pytest.raises(ModelError, match="started from other float weights"):
        deploykit.export(other, out=tmp_path / "bundle")


def test_what_cannot_work_is_refused_with_advice(model, tmp_path, normalised):
    with pytest.raises(UsageError, match=r"torch\.autocast"):
        model.half()
    with pytest.raises(UsageError, match="save its state_dict"):
        pickle.dumps(model)
    with pytest.raises(UsageError, match="prepared with bits=4"):
        deploykit.export(model, bits=8, out=tmp_path / "bundle")
    with pytest.raises(UsageError, match="give any other settings to prepare_qat"):
        deploykit.export(model, mean=(0, 0, 0), out=tmp_path / "bundle")
    with pytest.raises(UsageError, match="give that part alone"):
        deploykit.export(nn.Sequential(model), out=tmp_path / "bundle")
    with pytest.raises(UsageError, match="give prepare_qat that `input_size`"):
        model(normalised[..., :16])


def test_it_follows_to_and_trains_under_autocast(model, normalised):
    with torch.autocast("cpu", torch.bfloat16):
        model.to(memory_format=torch.channels_last).train()(normalised).sum().backward()
    assert all(each.grad is not None for each in model.parameters() if each.requires_grad)
    assert model.to("meta")(normalised.to("meta")).shape == (40, 10)


@pytest.mark.parametrize("decay", [0.9, 0.9999])
def test_a_moving_average_of_the_whole_state_still_loads(model, decay):
    average = ModelEmaV2(model, decay)
    for _ in range(200):
        average.update(model)
    model.load_state_dict(average.module.state_dict())
    assert average.module.trained_state()


def test_the_usual_tools_take_its_parameters_and_its_state(model, tmp_path):
    safetensors.torch.save_file(model.state_dict(), tmp_path / "state.safetensors")
    model.load_state_dict(safetensors.torch.load_file(tmp_path / "state.safetensors"))
    assert len(nn.utils.parameters_to_vector(model.parameters())) == sum(each.numel() for each in model.parameters())


def test_weights_get_gradients_in_evaluation_mode_and_frozen_ones_stay_frozen(normalised):
    source = tiny_model()
    source.stem.requires_grad_(False)
    model = deploykit.prepare_qat(source, data=normalised[:8]).eval()
    model(normalised).square().sum().backward()
    learning = {name for name, each in model.named_parameters() if each.grad is not None and each.grad.any()}
    assert {"quantized.network.body.layer_fc.weight", "quantized.network.body.layer_block1_conv1.norm.bias"} <= learning
    assert not any("layer_stem" in name for name in learning)


class OneLogit(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = tiny_model()
        self.pretrained_cfg = self.body.pretrained_cfg | {"label_names": None}

    def forward(self, x):
        return self.body(x)[:, 0]


def test_the_output_keeps_its_shape(normalised):
    assert deploykit.prepare_qat(OneLogit(), data=normalised[:8], task="binary")(normalised).shape == (40,)


def train_a_shard(rank, folder, target, images, logits):
    distributed.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    own = slice(rank, None, 2)
    model = nn.parallel.DistributedDataParallel(deploykit.prepare_qat(tiny_model(), data=images[own], target=target))
    fit(model, images[own], logits[own], 3)
    torch.save(dict(model.named_parameters()), folder / f"{rank}.pt")
    if rank == 0:
        deploykit.export(model, out=folder / "bundle", set={"gate.agreement": 0})
    distributed.destroy_process_group()


def test_it_trains_under_ddp_and_exports_from_inside_it(tmp_path, normalised, logits):
    torch.multiprocessing.spawn(train_a_shard, (tmp_path, "gpu", normalised, logits), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert all(torch.equal(first[key], second[key]) for key in first)
    assert Bundle.open(tmp_path / "bundle").manifest.quantization.learned == "thresholds and weights"


@pytest.mark.gpu
def test_it_trains_on_a_gpu_and_exports(model, tmp_path, normalised, logits):
    before = error(model, normalised, logits)
    images, wanted = normalised.cuda(), logits.cuda()
    assert error(fit(model.cuda(), images, wanted, 40), images, wanted) < 0.8 * before
    assert deploykit.export(model, out=tmp_path / "bundle", set={"gate.agreement": 0}).is_dir()


def test_the_example_runs(shared, tmp_path, monkeypatch, capsys):
    example = runpy.run_path(Path(deploykit.__file__).parents[1] / "examples/qat.py")
    monkeypatch.chdir(tmp_path)
    for name, step in (("train10k", 25), ("test", 100)):
        arrays = np.load(shared / f"cifar10/{name}.npz")
        np.savez(name, images=arrays["images"][::step], labels=arrays["labels"][::step])
    example["main"](str(shared / "cifar10/resnet20-12fca82f.th"), "train10k.npz", "test.npz", epochs=1)
    scores = [float(line.split()[-1].rstrip("%")) for line in capsys.readouterr().out.splitlines()]
    assert min(scores) > 80
    assert abs(scores[2] - scores[1]) <= 3

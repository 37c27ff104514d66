"""A trained regressor and a map, from training through the gate to every way of predicting."""

import base64
import io
import json

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import mean_absolute_error
from torch import nn

import deploykit
from deploykit import GateError, UsageError
from deploykit.common.bundle.reader import Bundle
from deploykit.compiler.planning.training_checkpoints import read_training_checkpoint
from tests.server import serving
from tests.shapes import HALF
from tests.support import leaves, write_video

INPUT = {"resize_to": 16, "interpolation": "bilinear", "mean": HALF, "std": HALF, "device": "cpu"}
INPUT |= {"task": "regression"}


def spots(count, seed):
    """Returns images of a bright spot, and a noisy measurement of its place, with x and y in different units."""
    random = np.random.default_rng(seed)
    places = random.uniform(3, 13, (count, 2))
    x, y = (np.arange(16) - places[:, axis, None] for axis in (0, 1))
    pixels = 255 * np.exp(-(x[:, None] ** 2 + y[..., None] ** 2) / 12)
    labels = (places - 8 + random.normal(0, 0.8, places.shape)) * (1, 0.1)
    return pixels[..., None].repeat(3, axis=3).astype(np.uint8), labels


def run(model, pixels):
    with torch.no_grad():
        return model(torch.tensor(pixels).movedim(-1, 1) / 127.5 - 1).numpy()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("spots")
    for seed, part in enumerate(("train", "val")):
        lines = ["path,x,y"]
        for number, (pixels, (x, y)) in enumerate(zip(*spots(160, seed), strict=True)):
            Image.fromarray(pixels).save(root / f"{part}{number}.png")
            lines.append(f"{part}{number}.png,{x},{y}")
        (root / f"{part}.csv").write_text("\n".join(lines))
    return root


@pytest.fixture(scope="module")
def model(folder):
    torch.manual_seed(0)
    layers = [part for before in (3, 8, 8) for part in (nn.Conv2d(before, 8, 3, 2, 1), nn.ReLU())]
    module = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, 2))
    settings = {"train.epochs": 12, "train.lr": 0.01, "train.workers": 0, "train.out": str(folder / "run")}
    trained = deploykit.train(model=module, data=folder / "train.csv", set=settings, **INPUT)
    module.load_state_dict(read_training_checkpoint(str(trained.checkpoint), False).state)
    return module.eval()


@pytest.fixture(scope="module")
def bundle(model, folder):
    data = {"data": folder / "train.csv", "val": folder / "val.csv"}
    return deploykit.export(model, **INPUT, **data, quant="ptq", out=folder / "bundle")


def test_eight_bits_pass_with_labels_and_without(bundle, model, folder):
    accuracy, (pixels, labels) = Bundle.open(bundle).manifest.accuracy, spots(160, 1)
    assert (accuracy.precision, accuracy.verdict) == ("int8", "pass")
    assert accuracy.float_metrics["mae"] == pytest.approx(mean_absolute_error(labels, run(model, pixels)), rel=1e-3)
    assert accuracy.metrics["r2"] > 0.8
    assert f"<b>{accuracy.metrics['mae']:.4g}</b>" in (bundle / "report.html").read_text()
    assert deploykit.evaluate(bundle, (pixels, labels)).metrics == pytest.approx(accuracy.metrics)
    assert deploykit.verify(bundle, pixels).accuracy.verdict == "pass"


def test_two_bits_fail(model, folder):
    with pytest.raises(GateError, match=r"The accuracy gate failed: the engine keeps .* accuracy by"):
        deploykit.export(model, **INPUT, data=folder / "train.csv", bits=2, set=["train.steps=8"], out=folder / "two")


def test_the_commands_give_the_values_under_the_tables_names(bundle, model, folder, cli):
    photo, expected = folder / "val0.png", pytest.approx(run(model, spots(160, 1)[0])[0], abs=0.1)
    assert json.loads(cli("predict", photo, "-b", bundle, "--format", "jsonl").out)["values"] == expected
    header, row = cli("predict", photo, "-b", bundle, "--format", "csv").out.splitlines()
    assert (header, list(map(float, row.split(",")[1:3]))) == ("input,x,y,error", expected)
    assert cli("predict", photo, "-b", bundle, "--output", "all.npy").status == 0
    assert np.load("all.npy")[0] == expected
    assert cli("eval", folder / "val.csv", "-b", bundle, "--by-class").out.startswith("MAE 0.")
    assert cli("triton", "-b", bundle, "-o", "models").status == 0


def test_a_step_that_moves_pixels_gets_a_warning_and_is_no_default(model, folder, tmp_path, caplog):
    for name, augment in (("usual", {}), ("flip", {"train.augment": ["flip"]})):
        settings = {"train.steps": 1, "train.workers": 0, "train.out": str(tmp_path / name), **augment}
        deploykit.train(model=model, data=folder / "train.csv", set=settings, **INPUT)
        assert ("flip moves pixels and not labels" in caplog.text) == bool(augment)


class Depth(nn.Conv2d):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(3, 1, 3, 2, 1)

    def forward(self, images):
        return 10 + super().forward(images)[:, 0]


def test_a_map_is_an_array_in_python_and_an_npy_file_elsewhere(folder, cli, tmp_path):
    pixels = leaves(40)[:, :16, :16]
    maps = run(Depth(), pixels)
    bundle = deploykit.export(Depth(), **INPUT, quant="ptq", data=pixels, out=tmp_path / "depth")
    assert Bundle.open(bundle).manifest.accuracy.gate.value > 0.99
    assert deploykit.evaluate(bundle, (pixels, maps + 1)).metrics["mae"] == pytest.approx(1, abs=0.01)
    with pytest.raises(UsageError, match=r"that of the model's output, \(8, 8\)"):
        deploykit.evaluate(bundle, (pixels, maps[:, :4]))

    Image.fromarray(pixels[0]).save("a.png")
    write_video(tmp_path / "b.mp4")
    with deploykit.Predictor(bundle) as predictor:
        assert predictor.predict("a.png").values == pytest.approx(maps[0], abs=0.05)
        assert predictor.predict("b.mp4").values.shape == (8, 8, 8)
    assert cli("predict", "a.png", "gone.png", "-b", bundle, "--output", "maps.npy").status == 1
    first, failed = np.load("maps.npy")
    assert first == pytest.approx(maps[0], abs=0.05)
    assert np.isnan(failed).all()
    with serving(bundle) as server:
        answer = server.request("/predict", (tmp_path / "a.png").read_bytes()).json
    assert np.load(io.BytesIO(base64.b64decode(answer["npy"]))) == pytest.approx(first, abs=1e-3)


def test_a_map_is_trained_on_maps_and_without_moving_them(tmp_path):
    pixels = leaves(40)[:, :16, :16]
    keywords = INPUT | {"model": Depth(), "data": (pixels, 10 + pixels[:, ::2, ::2, 0] / 255)}
    settings = {"train.epochs": 40, "train.lr": 0.02, "train.workers": 0, "train.out": str(tmp_path / "run")}
    with pytest.raises(UsageError, match="flip would leave the maps behind"):
        deploykit.train(**keywords, set=settings | {"train.augment": ["flip"]})
    assert deploykit.train(**keywords, set=settings).curves["held-out R²"][-1][1] > 0.5

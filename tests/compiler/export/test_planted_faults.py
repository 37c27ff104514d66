"""Each fault is caught, and blamed on the stage that has it."""

import re

import pytest
import torch
from torchvision import transforms

import deploykit
from deploykit import GateError
from deploykit.common.bundle.reader import Bundle
from deploykit.compiler.quant import lowering
from deploykit.runtime.media import cpu
from tests.support import PREPROCESSING, QUICK, TinyResNet, run_python, tiny_model

FRONT_END = "training transform -> cpu front end"


def training_transform(mean=PREPROCESSING.mean, std=PREPROCESSING.std, antialias=True, bgr=False, resize=36):
    return transforms.Compose(
        [
            transforms.PILToTensor(),
            transforms.Resize(resize, transforms.InterpolationMode.BICUBIC, antialias=antialias),
            transforms.CenterCrop(32),
            lambda pixels: (pixels.flip(0) if bgr else pixels) / 255,
            transforms.Normalize(mean, std),
        ]
    )


def assert_blamed(bundle, stage, cause, model=None, **flags):
    before = (bundle / "manifest.json").read_bytes()
    with pytest.raises(GateError, match=f"^Parity failed at '{re.escape(stage)}[^']*': .*{cause}"):
        deploykit.export(model or tiny_model(), out=bundle, device="cpu", **flags)
    assert (bundle / "manifest.json").read_bytes() == before
    assert Bundle.open(bundle).file("float.onnx")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"bgr": True}, "red and blue are swapped"),
        ({"mean": (0.485, 0.4, 0.33)}, "off by a constant"),
        ({"std": (0.25, 0.25, 0.25)}, "off by a factor"),
        ({"antialias": False}, "the resize or the crop differs"),
        ({"resize": 32}, "the resize or the crop differs"),
    ],
)
def test_settings_that_are_not_those_of_training(own_bundle, fault, cause):
    assert_blamed(own_bundle, FRONT_END, cause, transform=training_transform(**fault))
    assert cause in own_bundle.with_name("bundle.failed.html").read_text()


def test_the_right_settings_pass_and_clear_the_failed_report(tmp_path, cli):
    (tmp_path / "mine.py").write_text(
        "from tests.compiler.export.test_planted_faults import training_transform\nval = training_transform(bgr=True)"
    )
    arguments = ("export", "tests.support:tiny_model", "--transform", "mine.py:val")
    assert cli(*arguments).status == 3
    assert [path.name for path in tmp_path.glob("*bundle*")] == ["bundle.failed.html"]
    assert cli(*arguments, "--set", "channel_order=bgr").status == 0
    assert [path.name for path in tmp_path.glob("*bundle*")] == ["bundle"]


def test_a_front_end_that_stops_antialiasing_is_caught_with_no_transform_given(own_bundle, monkeypatch, cli):
    fit = cpu.fit
    monkeypatch.setattr(
        cpu, "fit", lambda picture, steps, *rest: fit(picture, steps.model_copy(update={"antialias": False}), *rest)
    )
    assert_blamed(own_bundle, FRONT_END, "the resize or the crop differs")
    run = cli("verify", "-b", own_bundle)
    assert (run.status, f"Parity failed at '{FRONT_END}'" in run.err) == (3, True)


class AnswersOnce(TinyResNet):
    def forward(self, x):
        return super().forward(x).view(1, -1)


class BakesItsBatch(TinyResNet):
    def forward(self, x):
        return super().forward(x).view(int(x.shape[0]), -1)


class BranchesOnData(TinyResNet):
    def forward(self, x):
        return super().forward(x if x.mean() > 0 else -x)


class BranchesWhenTraced(TinyResNet):
    def forward(self, x):
        return super().forward(-x if torch.jit.is_tracing() and x.mean() < -1 else x)


class MixesItsBatch(TinyResNet):
    def forward(self, x):
        return super().forward(x - x.mean(dim=0))


@pytest.mark.parametrize(
    ("kind", "stage", "cause"),
    [
        (AnswersOnce, "eager model -> traced graph", "1 answers for 2 inputs"),
        (BakesItsBatch, "eager model -> traced graph", "fixes its batch size"),
        (BranchesOnData, "eager model -> traced graph", r"branches on its data at .*x\.mean"),
        (BranchesWhenTraced, "eager model -> torchscript graph", "a branch that tracing fixed"),
        (MixesItsBatch, "eager model -> traced graph", "changes with its batch"),
    ],
)
def test_a_model_that_no_graph_can_follow(own_bundle, kind, stage, cause):
    assert_blamed(own_bundle, stage, cause, kind())


def test_one_corrupted_scale(own_bundle, monkeypatch):
    write = lowering._Lowering.dequantized

    def corrupted(own, name, codes, scale, axis):
        return write(own, name, codes, scale * (1.5 if name == "block1.conv2/weight" else 1), axis)

    monkeypatch.setattr(lowering._Lowering, "dequantized", corrupted)
    assert_blamed(
        own_bundle, "simulation -> cpu graph (int8)", "does not compute what was simulated", quant="ptq", set=QUICK
    )


SATURATING = """
import sys, deploykit
from deploykit.compiler.quant import calibration, layer
from tests.support import QUICK, tiny_model

layer.weight_limit = calibration.weight_limit = lambda bits, target: 127
deploykit.export(tiny_model(), quant="ptq", set=QUICK, device="cpu", out=sys.argv[1])
"""


def test_an_engine_that_saturates(tmp_path, pytestconfig):
    """The real one, held to AVX2 and given the full-range weights that other tools write."""
    run = run_python("-c", SATURATING, tmp_path / "bundle", cwd=pytestconfig.rootpath, ONEDNN_MAX_CPU_ISA="AVX2")
    assert "GateError: Parity failed at 'simulation -> cpu graph (int8) on openvino'" in run.stderr


@pytest.mark.parametrize(
    "settings",
    [
        {"interpolation": "nearest"},
        {"interpolation": "lanczos"},
        {"interpolation": "box"},
        {"interpolation": "bilinear", "antialias": False},
        {"interpolation": "bicubic", "antialias": False},
        {"resize": (40, 50), "channel_order": "bgr"},
    ],
    ids=str,
)
def test_no_kind_of_resize_raises_a_false_alarm(tmp_path, photos, settings):
    bundle = deploykit.export(tiny_model(), val=photos, out=tmp_path / "b", **settings)
    assert Bundle.open(bundle).manifest.checks[0].verdict == "pass"

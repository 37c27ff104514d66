"""Small members of each family, with random weights. benchmarks/families.py exports them at full size."""

import pytest
import timm
import torch
from timm.models.densenet import DenseNet
from timm.models.swin_transformer import SwinTransformer
from torchvision.models.mobilenetv3 import MobileNetV3

import deploykit
from deploykit import Predictor
from deploykit.common.bundle.reader import Bundle
from deploykit.common.core.inputs import InputSpec
from tests.support import MOBILENET_BLOCKS, PREPROCESSING, QUICK, photo, settled

FAMILIES = {
    "mobilenetv3": lambda: MobileNetV3(MOBILENET_BLOCKS, last_channel=64, num_classes=10),
    "efficientnet": lambda: timm.create_model("test_efficientnet", num_classes=10),
    "densenet": lambda: DenseNet(growth_rate=8, block_config=(2, 2), num_classes=10),
    "convnext": lambda: timm.create_model("test_convnext", num_classes=10, ls_init_value=0.3),
    "swin": lambda: SwinTransformer(64, num_classes=10, embed_dim=16, depths=(2, 1), num_heads=(2, 2), window_size=4),
}
# Each is about twice the family's own error. Thresholds four times too wide, which waste two bits, exceed every one.
MOST_ERROR = {"mobilenetv3": 0.05, "efficientnet": 0.05, "densenet": 0.012, "convnext": 0.055, "swin": 0.03}


def assert_checked(bundle, most_error):
    """The export allows a graph to differ by its simulation's error, so it is that error which needs a limit here."""
    checks = Bundle.open(bundle).manifest.checks
    assert [check.verdict for check in checks if " graph " in check.stage] == ["pass"] * 8
    assert max(check.error for check in checks if check.kind == "simulation") < most_error


@pytest.mark.parametrize("family", FAMILIES)
def test_float_and_int8_graphs_match_their_simulation(tmp_path, family):
    torch.manual_seed(0)
    model = settled(FAMILIES[family](), InputSpec(height=64, width=64), bias=2)
    steps = {"input_size": 64, "mean": PREPROCESSING.mean, "std": PREPROCESSING.std}
    out = deploykit.export(model, quant="pact", **steps, set=QUICK, out=tmp_path / "bundle")
    assert_checked(out, MOST_ERROR[family])


def test_a_one_channel_model_that_is_not_square(tmp_path):
    torch.manual_seed(0)
    model = timm.create_model("test_resnet", in_chans=1, num_classes=10)
    with pytest.raises(deploykit.ModelError, match=r'for one channel, give `set=\["mean=M", "std=S"\]`'):
        deploykit.export(model, out=tmp_path / "bundle")
    steps = {"input_size": (40, 96), "mean": 0.5, "std": 0.25}
    out = deploykit.export(model, quant="ptq", **steps, set=QUICK, out=tmp_path / "bundle")
    assert_checked(out, most_error=0.018)
    assert Bundle.open(out).manifest.input.shape == (40, 96, 1)
    with Predictor(out) as predictor:
        assert len(predictor.predict(photo()).predictions) == 5

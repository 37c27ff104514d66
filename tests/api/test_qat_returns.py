"""A prepared detector or segmenter can be called, and its result read, as the float model's was."""

import pytest
import torch
from torchvision.models import detection, segmentation
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator

import deploykit
from tests import shapes
from tests.support import QUICK, need

IMAGES = [torch.tensor(shapes.scene(seed, 64, 64)[0]).permute(2, 0, 1) / 255 for seed in range(2)]
TARGETS = [{"boxes": torch.tensor([[8.0, 8, 40, 44]]), "labels": torch.tensor([1])}] * 2


def backbone():
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 16, 8, 8), torch.nn.ReLU())
    module.out_channels = 16
    return module


def ssd():
    body = backbone()
    body.out_channels = [16]
    return detection.ssd.SSD(body, DefaultBoxGenerator([[2]]), (64, 64), 3)


def retinanet():
    anchors = AnchorGenerator([[32]], [[1.0]])
    return detection.RetinaNet(backbone(), 3, 64, 64, anchor_generator=anchors, score_thresh=0.001)


@pytest.mark.parametrize("build", [ssd, retinanet])
def test_a_torchvision_detector_gives_its_own_losses_and_detections(build):
    torch.manual_seed(0)
    model = build().train()
    prepared = deploykit.prepare_qat(model, device="cpu", set=QUICK)
    losses = prepared(IMAGES, TARGETS)
    torch.testing.assert_close(losses, model(IMAGES, TARGETS), rtol=0.03, atol=0)
    sum(losses.values()).backward()
    assert any(each.grad.any() for name, each in prepared.named_parameters() if name.endswith("backbone_0.weight"))
    ours, theirs = (each.eval()(IMAGES)[0] for each in (prepared, model))
    assert ours["scores"][0].item() == pytest.approx(theirs["scores"][0].item(), rel=0.03)


def test_a_torchvision_segmenter_gives_a_dict_with_logits_at_the_size_of_its_input():
    class Levels(torch.nn.Sequential):
        def forward(self, images):
            return {"out": super().forward(images)}

    model = segmentation.FCN(Levels(*backbone()), torch.nn.Conv2d(16, 3, 1)).eval()
    prepared = deploykit.prepare_qat(model, **shapes.INPUT, labels=shapes.MASK_NAMES, set=QUICK)
    batch = torch.stack(IMAGES)[:, :, :48] * 2 - 1
    torch.testing.assert_close(prepared(batch), dict(model(batch)), rtol=0, atol=0.02)


def test_a_transformers_segmenter_gives_its_own_kind_of_output():
    need("transformers", "hf")
    import transformers

    sizes = {"depths": [1] * 4, "hidden_sizes": [8] * 4, "num_attention_heads": [1] * 4, "decoder_hidden_size": 8}
    model = transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig(**sizes)).eval()
    prepared = deploykit.prepare_qat(model, **shapes.INPUT, set=QUICK)
    batch = torch.stack(IMAGES)[:, :, :48]
    assert prepared(batch).logits.shape == model(batch).logits.shape

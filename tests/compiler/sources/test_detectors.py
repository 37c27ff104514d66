"""The libraries' detectors and segmenters, against their own inference and losses."""

import copy

import numpy as np
import pytest
import torch
from torchvision.models import detection, segmentation
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.models.mobilenetv3 import MobileNetV3

import deploykit
from deploykit import Predictor
from deploykit.common.bundle.reader import Bundle
from deploykit.compiler.sources.detectors import AnchorDetector
from tests.shapes import HALF, scene
from tests.support import MOBILENET_BLOCKS, QUICK, SPEC, leaves, need

SIDE = 96
PIXELS = leaves(1, spec=SPEC.model_copy(update={"height": SIDE, "width": SIDE}))[0]
IMAGE = torch.tensor(PIXELS).permute(2, 0, 1) / 255


def with_settled_norms(model):
    """A random network's outputs depend on the image only once its norms have real statistics."""
    for norm in model.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.momentum = 1.0
            torch.nn.init.constant_(norm.bias, 0.5)
    batch = torch.tensor(leaves(4, spec=SPEC.model_copy(update={"height": SIDE, "width": SIDE})))
    network = AnchorDetector(model) if hasattr(model, "anchor_generator") else model
    with torch.no_grad():
        network.train()(batch.permute(0, 3, 1, 2) / 127.5 - 1)
    return model.eval()


def ssdlite():
    model = detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=4)
    model.transform.fixed_size = (SIDE, SIDE)
    for stage in model.backbone.features:  # blocks that keep their input's shape only make the test slower
        for name, block in list(stage.named_children()):
            if getattr(block, "use_res_connect", False):
                setattr(stage, name, torch.nn.Identity())
    return model


def retinanet():
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None, norm_layer=torch.nn.BatchNorm2d)
    model = detection.RetinaNet(backbone, 4, min_size=SIDE, max_size=SIDE)
    torch.nn.init.normal_(model.head.classification_head.cls_logits.weight, std=0.3)
    return model


@pytest.mark.parametrize("build", [ssdlite, retinanet])
def test_a_torchvision_detector_gives_its_own_best_boxes(build, tmp_path):
    torch.manual_seed(0)
    model = with_settled_norms(build())
    with torch.no_grad():
        (theirs,) = model([IMAGE])
    theirs = {name: values[:5].numpy() for name, values in theirs.items()}
    bundle = deploykit.export(model, device="cpu", out=tmp_path / "bundle")
    assert [check.verdict for check in Bundle.open(bundle).manifest.checks if check.kind == "adapter"] == ["pass"]
    ours = Predictor(bundle, device="cpu", threshold=0.1).predict(PIXELS).predictions[:5]
    assert [each.index for each in ours] == theirs["labels"].tolist()
    assert [each.score for each in ours] == pytest.approx(theirs["scores"], abs=1e-3)
    assert np.array([each.box for each in ours]) == pytest.approx(theirs["boxes"], abs=0.1)


@pytest.mark.parametrize("build", [ssdlite, retinanet])
def test_the_loss_is_torchvisions_own_also_with_an_empty_image(build):
    torch.manual_seed(0)
    model = with_settled_norms(build())
    boxes = torch.tensor([[10.0, 20, 60, 70], [30, 5, 90, 50]])
    targets = [{"boxes": boxes, "labels": torch.tensor([1, 3])}, {"boxes": boxes[:0], "labels": torch.tensor([1])[:0]}]
    ours = AnchorDetector(copy.deepcopy(model)).eval()
    outputs = ours(model.transform([IMAGE, IMAGE.flip(1)])[0].tensors)
    loss = ours.loss(outputs["logits"], outputs["boxes"], [each | {"boxes": each["boxes"] / SIDE} for each in targets])
    model.training = True  # which gives the losses, and leaves the norms as they are
    assert loss.item() == pytest.approx(sum(model([IMAGE, IMAGE.flip(1)], targets).values()).item(), rel=1e-3)


def test_a_torchvision_segmenter_gives_its_own_mask(tmp_path):
    torch.manual_seed(0)
    backbone = IntermediateLayerGetter(MobileNetV3(MOBILENET_BLOCKS, 64).features, {"2": "low", "4": "high"})
    model = with_settled_norms(segmentation.LRASPP(backbone, low_channels=24, high_channels=48, num_classes=4))
    bundle = deploykit.export(model, input_size=SIDE, mean=HALF, std=HALF, device="cpu", out=tmp_path / "bundle")
    theirs = model(IMAGE[None] * 2 - 1)["out"][0].argmax(0).numpy()
    assert len(np.unique(theirs)) > 1
    assert (Predictor(bundle, device="cpu").predict(PIXELS).mask == theirs).mean() > 0.999


@pytest.fixture
def transformers():
    need("transformers", "hf")
    torch.manual_seed(0)
    return __import__("transformers")


def test_a_detr_gives_the_boxes_of_its_processor_and_builds_for_tensorrt(cli, transformers, tmp_path):
    backbone = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[16, 32], depths=[1, 1], out_indices=[2])
    sizes = {"d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "encoder_layers": 1, "decoder_layers": 1}
    config = transformers.DetrConfig(backbone_config=backbone, num_queries=6, num_labels=3, init_std=0.2, **sizes)
    model = transformers.DetrForObjectDetection(config).eval()
    processor = transformers.DetrImageProcessor(size={"height": 64, "width": 64})
    model.save_pretrained(tmp_path / "detr")
    processor.save_pretrained(tmp_path / "detr")
    pixels = scene(0)[0]
    outputs = model(**processor(pixels, return_tensors="pt"))
    (theirs,) = processor.post_process_object_detection(outputs, 0, [pixels.shape[:2]])
    order = theirs["scores"].argsort(descending=True)

    bundle = deploykit.export(f"hf:{tmp_path / 'detr'}", quant="ptq", device="cpu", set=QUICK, out=tmp_path / "b")
    ours = Predictor(bundle, device="cpu", precision="float32", threshold=0).predict(pixels).predictions
    assert [each.index for each in ours] == theirs["labels"][order].tolist()
    boxes = theirs["boxes"][order].detach().numpy().clip(0, (200, 120, 200, 120))
    assert np.array([each.box for each in ours]) == pytest.approx(boxes, abs=1)
    need("tensorrt_rtx", "tensorrt-rtx")
    assert "in int8" in cli("compile", "-b", bundle, "--runtime", "tensorrt-rtx").out


def test_a_segformer_gives_the_mask_of_its_processor(transformers, tmp_path):
    sizes = {"depths": [1] * 4, "hidden_sizes": [16] * 4, "num_attention_heads": [1] * 4, "decoder_hidden_size": 16}
    config = transformers.SegformerConfig(num_labels=3, initializer_range=0.3, **sizes)
    model = transformers.SegformerForSemanticSegmentation(config).eval()
    processor = transformers.SegformerImageProcessor(size={"height": 64, "width": 64})
    model.save_pretrained(tmp_path / "segformer")
    processor.save_pretrained(tmp_path / "segformer")
    outputs = model(**processor(PIXELS, return_tensors="pt"))
    (theirs,) = processor.post_process_semantic_segmentation(outputs, [(SIDE, SIDE)])
    assert len(theirs.unique()) > 1
    bundle = deploykit.export(f"hf:{tmp_path / 'segformer'}", device="cpu", out=tmp_path / "bundle")
    assert (Predictor(bundle, device="cpu").predict(PIXELS).mask == theirs.numpy()).mean() > 0.98

"""torchvision's detectors and segmenters as the user gives them, and the stage that holds our adapters to that."""

from dataclasses import replace

import albumentations as A
import numpy as np
import pytest
import torch
from albumentations.pytorch import ToTensorV2
from PIL import Image
from torch import nn
from torchvision import models
from torchvision.models import detection, segmentation
from torchvision.models.detection._utils import overwrite_eps
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.ssd import SSD
from torchvision.ops import FrozenBatchNorm2d
from torchvision.transforms import v2
from torchvision.transforms.functional import to_tensor

import deploykit
from deploykit import GateError, Predictor, UsageError
from deploykit.common.bundle.reader import Bundle
from deploykit.common.config.recipes import build_recipe
from deploykit.compiler.sources import adapters
from deploykit.compiler.sources.detectors import AnchorDetector
from deploykit.compiler.sources.loading import load_model
from tests.compiler.sources.preparing import adapter_check, assert_same_boxes, prepared, shown
from tests.shapes import HALF
from tests.support import QUICK, photo

TO_FLOAT = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]


def backbone():
    torch.manual_seed(0)
    norm = FrozenBatchNorm2d(8)
    norm.running_var.uniform_(0.5, 2)
    return nn.Sequential(nn.Conv2d(3, 8, 16, 16), norm, nn.ReLU())


def ssd(kind=SSD):
    features = backbone()
    features.out_channels = [8]
    model = kind(features, DefaultBoxGenerator([[2]]), (64, 64), 3)
    model.head.classification_head.module_list[0].weight.data *= 4
    return model.eval()


def retinanet(classes=2, min_size=72, max_size=1333):
    features = backbone()
    features.out_channels = 8
    anchors = AnchorGenerator(((24,),), ((1.0, 2.0),))
    model = detection.RetinaNet(features, classes, min_size, max_size, anchor_generator=anchors, score_thresh=0)
    for layer in model.head.modules():
        if isinstance(layer, nn.Conv2d):
            layer.reset_parameters()
    model.head.classification_head.cls_logits.weight.data *= 30
    return model.eval()


@pytest.mark.parametrize(
    ("model", "side"),
    [(retinanet(), 72), (retinanet(classes=1), 72), (retinanet(min_size=800, max_size=50), 50), (ssd(), 64)],
    ids=["padded to 96", "one class", "held by max_size", "ssd"],
)
def test_a_detector_gives_torchvisions_boxes_of_every_class(model, side):
    image, ours = photo().resize((side, side)), prepared(model, threshold=0.01)
    assert_same_boxes(shown(ours, image).predictions, model([to_tensor(image)])[0], count=8)
    assert adapter_check(ours).verdict == "pass"


def test_retinanets_class_0_is_named_as_the_labels_say():
    assert prepared(retinanet(), labels=["tree", "bush"]).classes.labels == ("tree", "bush")
    assert prepared(retinanet(), labels=["bush"]).classes.labels == ("__background__", "bush")
    without = prepared(retinanet(), background="first", nms=0.9, threshold=0.01)
    assert {each.index for each in shown(without, photo()).predictions} == {1}
    assert adapter_check(without).verdict == "pass"
    with pytest.raises(UsageError, match="SSD has `background: first`; leave out `background`"):
        prepared(ssd(), background="none")


def with_boxes(*steps):
    pipeline = A.Compose([*steps, ToTensorV2()], bbox_params=A.BboxParams("pascal_voc", label_fields=["names"]))
    return pipeline, lambda image: pipeline(image=np.array(image), bboxes=[], names=[])["image"]


def as_it_is(pipeline):
    return pipeline, pipeline


WHOLE_NUMBERS, IN_LEVELS = with_boxes(A.Resize(64, 64))
PIPELINES = {
    "no Normalize": as_it_is(v2.Compose([v2.Resize((64, 64)), *TO_FLOAT])),
    "a second Normalize": with_boxes(A.Resize(64, 64), A.Normalize()),
    "another size": as_it_is(v2.Compose([v2.Resize((96, 80)), *TO_FLOAT])),
    "no resize": as_it_is(detection.SSD300_VGG16_Weights.COCO_V1.transforms()),
    "whole numbers": (WHOLE_NUMBERS, lambda image: IN_LEVELS(image) / 255),
    "a step for boxes": (v2.Compose([*TO_FLOAT, v2.SanitizeBoundingBoxes()]), to_tensor),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_a_detectors_own_normalisation_and_resize_follow_the_users_transform(name):
    transform, call = PIPELINES[name]
    model, image = ssd(), photo().resize((200, 120))
    tensor = call(image)
    (theirs,) = model([tensor])
    theirs["boxes"] *= torch.tensor([200 / tensor.shape[2], 120 / tensor.shape[1]] * 2)
    ours = prepared(model, transform, threshold=0.01)
    assert_same_boxes(shown(ours, image).predictions, theirs, pixels=1, score=0.01)
    assert adapter_check(ours).verdict == "pass"


def test_the_inner_resize_and_the_check_go_through_quantization_aware_training(tmp_path):
    transform, model = PIPELINES["another size"][0], ssd()
    trainable = deploykit.prepare_qat(model, transform=transform, device="cpu", set=QUICK)
    bundle = deploykit.export(trainable, out=tmp_path / "bundle")
    assert "adapter" in [check.kind for check in Bundle.open(bundle).manifest.checks]
    image = photo().resize((80, 96))
    with Predictor(bundle, precision="float32", threshold=0.01) as predictor:
        assert_same_boxes(predictor.predict(image).predictions, model([transform(image)])[0])


def wrong_strides(detector):
    detector._divisor = 1


def no_class_0(detector):
    detector.known = replace(detector.known, background="first")


def softmax_for_sigmoid(detector):
    detector.known = replace(detector.known, score="softmax")


def no_suppression(detector):
    detector.known = replace(detector.known, nms=None)


def boxes_off_by_a_pixel(detector):
    detector.register_forward_hook(lambda _, __, found: found | {"boxes": found["boxes"] + 1 / 72})


def another_epsilon(detector):
    detector.backbone[1].eps = 0.1


@pytest.mark.parametrize(
    "fault", [wrong_strides, no_class_0, softmax_for_sigmoid, no_suppression, boxes_off_by_a_pixel, another_epsilon]
)
def test_a_fault_in_the_adapter_fails_its_stage(monkeypatch, fault):
    class Faulty(AnchorDetector):
        def __init__(self, model):
            super().__init__(model)
            fault(self)

    monkeypatch.setattr(adapters, "AnchorDetector", Faulty)
    model = retinanet()
    model.nms_thresh = 0.3
    assert adapter_check(prepared(model)).verdict == "fail"


def test_a_subclass_that_answers_otherwise_is_not_exported_as_its_base(tmp_path):
    class Mirrored(SSD):
        def forward(self, images):
            return super().forward([image.flip(2) for image in images])

    with pytest.raises(GateError, match=r"Parity failed at 'model as given -> eager model'.*subclass"):
        deploykit.export(ssd(Mirrored), device="cpu", out=tmp_path / "bundle")


def test_a_segmenter_is_checked_too_and_a_subclass_keeps_its_forward(monkeypatch):
    class Inverted(segmentation.FCN):
        def forward(self, images):
            return -super().forward(images)["out"]

    parts = models._utils.IntermediateLayerGetter(backbone(), {"2": "out"}), nn.Conv2d(8, 3, 1)
    flags, image = {"input_size": 64, "mean": HALF, "std": HALF}, photo().resize((64, 64))
    expected = Inverted(*parts)(to_tensor(image)[None] * 2 - 1)[0].argmax(0).numpy()
    assert (shown(prepared(Inverted(*parts), **flags), image).mask == expected).mean() > 0.999

    assert adapter_check(prepared(segmentation.FCN(*parts), **flags)).verdict == "pass"
    forward = adapters.CoarseSegmenter.forward
    monkeypatch.setattr(adapters.CoarseSegmenter, "forward", lambda own, images: forward(own, images).flip(3))
    assert adapter_check(prepared(segmentation.FCN(*parts), **flags)).verdict == "fail"


def test_frozen_norms_without_an_epsilon_can_train():
    model = retinanet()
    overwrite_eps(model, 0.0)
    ours = prepared(model)
    assert adapter_check(ours).verdict == "pass"
    assert ours.network.model.train()(torch.randn(2, 3, 72, 72))["logits"].isfinite().all()


def test_an_ssdlite_that_started_from_imagenets_backbone_loads(tmp_path, monkeypatch):
    weights = models.mobilenet_v3_large().state_dict()
    monkeypatch.setattr(models.MobileNet_V3_Large_Weights, "get_state_dict", lambda *_, **__: weights)
    theirs = detection.ssdlite320_mobilenet_v3_large(num_classes=3).eval()
    torch.save(theirs.state_dict(), tmp_path / "best.pt")
    flags = {"model": "torchvision:ssdlite320_mobilenet_v3_large", "checkpoint": tmp_path / "best.pt", "num_classes": 3}
    ours = load_model(build_recipe(flags=flags)).original.module
    assert repr(ours) == repr(theirs)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_a_transparent_image_is_filled_as_the_reference_fills_it():
    def on(ground):
        return lambda image: Image.alpha_composite(Image.new("RGBA", image.size, ground), image.convert("RGBA"))

    def alpha(*first, **flags):
        steps = [*first, v2.Resize((64, 64)), *TO_FLOAT, v2.Normalize(HALF, HALF)]
        flags |= {"resize_to": 64, "mean": HALF, "std": HALF}
        return prepared(nn.Conv2d(3, 2, 1), v2.Compose(steps), **flags).preprocessing.alpha

    def rgb(image):
        return image.convert("RGB")

    assert prepared(ssd()).preprocessing.alpha == alpha() == alpha(rgb) == "drop"
    assert (alpha(on("white"), rgb), alpha(on("black"), rgb), alpha(alpha="black")) == ("white", "black", "black")
    assert prepared(ssd()).subject == prepared(ssd(), alpha="white").subject  # so older calibration tables still fit

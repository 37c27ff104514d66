"""Labels move with the pixels, and detectors and segmenters learn in the one loop."""

import numpy as np
import pytest
from PIL import Image

import deploykit
from deploykit import UsageError
from deploykit.common.core.annotations import VOID
from deploykit.common.core.classes import Classes
from deploykit.common.core.inputs import InputSpec
from deploykit.common.core.preprocessing import Preprocessing
from deploykit.common.datasets.dataset import open_dataset
from tests.compiler.training.stand_ins import loader_for
from tests.shapes import INPUT, MASK_NAMES, NAMES, SIZE, ColourDetector, colour_segmenter, scene, write_scenes
from tests.support import QUICK, need

STRETCH = Preprocessing(resize=SIZE, keep_ratio=False, interpolation="bilinear", mean=(0.5,) * 3, std=(0.5,) * 3)
LETTERBOX = STRETCH.model_copy(update={"keep_ratio": True, "border": (128, 128, 128)})
CORNER = LETTERBOX.model_copy(update={"pad_at": "corner"})
BOTH_FLIPS = ["flip", {"flip": {"axes": "vertical"}}]


def batches(scenes, kind, preprocessing=STRETCH, rank=0, processes=1, **train):
    data = open_dataset(scenes, Classes(labels=tuple(NAMES if kind == "boxes" else MASK_NAMES)), kind=kind)
    spec, flags = InputSpec(height=SIZE[0], width=SIZE[1]), {"train": {"batch_size": 5, **train}}
    return list(loader_for(data, kind, spec, preprocessing, flags, rank, processes).epoch(0))


@pytest.mark.parametrize(
    ("loader", "preprocessing", "augment"),
    [
        ("torch", STRETCH, ["iou_crop", *BOTH_FLIPS]),
        ("torch", LETTERBOX, [{"zoom_out": {"most": 1.5}}, "pad_crop", "flip"]),
        ("torch", CORNER, BOTH_FLIPS),
        ("dali", STRETCH, ["iou_crop", *BOTH_FLIPS]),
    ],
)
def test_boxes_move_with_the_pixels(scenes, loader, preprocessing, augment):
    if loader == "dali":
        need("nvidia.dali", "dali")
    red_lefts = []
    for images, labels, _ in batches(scenes, "boxes", preprocessing, loader=loader, augment=augment):
        seen = ColourDetector()(images)["boxes"].detach()
        for own, rows in zip(seen, labels, strict=True):
            for *fractions, index in rows[rows[:, 4] >= 0].tolist():
                assert own[int(index)].numpy() == pytest.approx(np.multiply(fractions, SIZE[::-1] * 2), abs=2)
                red_lefts += [fractions[0]] if index == 0 else []
    assert min(red_lefts) < 0.3
    assert max(red_lefts) > 0.45  # it was flipped


def test_dali_gives_each_process_its_own_shard(scenes):
    need("nvidia.dali", "dali")
    shards = [batches(scenes, "boxes", rank=rank, processes=2, loader="dali", augment=[]) for rank in (0, 1)]
    first, second = ({tuple(rows.flatten().tolist()) for batch in shard for rows in batch.labels} for shard in shards)
    assert len(first) == 10
    assert len(first | second) == 20


@pytest.mark.parametrize("preprocessing", [STRETCH, LETTERBOX, CORNER])
def test_masks_move_with_the_pixels_and_padding_is_void(scenes, preprocessing):
    first = "random_resized_crop" if preprocessing is STRETCH else "pad_crop"
    for images, masks, _ in batches(scenes, "mask", preprocessing, augment=[first, *BOTH_FLIPS]):
        seen = colour_segmenter()[1](images).argmax(1)
        assert (seen == masks)[masks != VOID].float().mean() > 0.98
        assert bool((masks[:, 0] == VOID).all()) == (preprocessing is LETTERBOX)
        assert bool((masks[:, -1] == VOID).all()) == (preprocessing is not STRETCH)


def test_a_step_that_would_leave_the_labels_behind_is_refused(scenes):
    with pytest.raises(UsageError, match="would leave boxes and masks behind"):
        batches(scenes, "mask", augment=["rand_augment"])


def test_training_asks_where_masks_may_count_from_0_or_from_1(tmp_path):
    mask = scene(0)[2]
    mask[0] = len(MASK_NAMES)
    Image.fromarray(mask).save(write_scenes(tmp_path, 1) / "masks/0.png")
    with pytest.raises(UsageError, match=r"reduce_labels=true.* if 0 is void"):
        batches(tmp_path, "mask")


@pytest.mark.parametrize(("kind", "names", "metric"), [("ssd", NAMES, "ap50"), ("fcn", MASK_NAMES, "miou")])
def test_a_network_on_a_backbone_learns_and_its_checkpoint_exports_in_int8(cli, scenes, kind, names, metric):
    settings = {"train.steps": 60, "train.lr": 3e-3, "train.out": "run", "train.eval_every": 100, "pretrained": False}
    model = {"model": f"{kind}:test_resnet", "num_classes": len(names), "labels": names, "input_size": 64}
    trained = deploykit.train(data=scenes, val=scenes, device="cpu", set=model | settings)
    bundle = deploykit.export(checkpoint=trained.checkpoint, quant="ptq", data=scenes, keep=0.8, set=QUICK)
    assert deploykit.evaluate(bundle, scenes, device="cpu").metrics[metric] > 0.7
    need("tensorrt_rtx", "tensorrt-rtx")
    assert "in int8" in cli("compile", "-b", bundle, "--runtime", "tensorrt-rtx").out


def test_a_detector_without_a_known_loss_says_so(scenes, tmp_path):
    settings = {"labels": NAMES, "quant": "pact", "data": scenes, "set": {"train.distill": 0.5}}
    with pytest.raises(UsageError, match="Only SSD and RetinaNet can learn from labelled boxes"):
        deploykit.export(ColourDetector(), **INPUT, **settings, out=tmp_path / "bundle")

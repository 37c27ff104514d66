"""Preprocessing that is read from the user's own pipeline. The expected pixels are the pipeline's."""

import logging

import albumentations as A
import cv2
import numpy as np
import pytest
import timm
import torch
from albumentations.pytorch import ToTensorV2
from PIL import Image, ImageOps
from timm.data import create_transform
from torch import nn
from torchvision import models, tv_tensors
from torchvision import transforms as v1
from torchvision.transforms import v2

import deploykit
from deploykit import GateError, UsageError
from deploykit.common.bundle.reader import Bundle
from deploykit.common.config.schema import Recipe
from deploykit.compiler.sources.loading import load_model
from deploykit.compiler.sources.settings import resolve_input
from deploykit.compiler.sources.transforms import as_levels, reference_transform
from deploykit.runtime.checks.pixel_stages import padding_cause
from deploykit.runtime.media.resize import Picture, fit
from tests.support import TinyResNet, photo

MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.25, 0.3)
FLAGS = {"input_size": (32, 32), "mean": (0.5,) * 3, "std": (0.25,) * 3}
NORMALISE = v1.Normalize(MEAN, STD)
TO_FLOAT = v2.ToDtype(torch.float32, scale=True)
SIZES = [(211, 140), (97, 203), (150, 131), (20, 27), (64, 64), (320, 45), (85, 320)]


def bare(channels=3):
    return nn.Sequential(nn.Conv2d(channels, 8, 3, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10))


def resolved(transform=None, model=None, **flags):
    recipe = Recipe(**flags)
    return resolve_input(recipe, load_model(recipe, model or bare()), transform)


def assert_same_pixels(spec, steps, expected, limit=0.6):
    for size in SIZES:
        image = photo().resize(size)
        ours = steps.normalise(fit(Picture.of(np.asarray(image)), steps, spec)[None])[0]
        levels = 255 * np.abs(ours - np.asarray(expected(image))) * np.reshape(steps.std, (-1, 1, 1))
        assert levels.mean() < limit, size


def padded(image, size=(32, 32), colour=None):
    return (v1.functional.to_tensor(ImageOps.pad(image, size, Image.Resampling.BILINEAR, colour)) - 0.5) / 0.25


TORCHVISION = {
    "v1": v1.Compose([v1.Resize(37), v1.CenterCrop(32), v1.ToTensor(), NORMALISE]),
    "stretched": v1.Compose([v1.Resize((24, 40), Image.Resampling.BICUBIC), v1.ToTensor()]),
    "one mean": v1.Compose([v1.Resize((40, 36)), v1.CenterCrop((31, 33)), v1.ToTensor(), v1.Normalize(0.5, 0.5)]),
    "nearest": v1.Compose([v1.Resize((32, 32), v1.InterpolationMode.NEAREST), v1.ToTensor()]),
    "grey": v1.Compose([v1.Grayscale(), v1.Resize((28, 28)), v1.ToTensor(), v1.Normalize((0.13,), (0.3,))]),
    "Pillow antialiases": v1.Compose([v1.Resize((32, 32), antialias=False), v1.ToTensor()]),
    "tensors need not": v1.Compose([v1.ToTensor(), v1.Resize((32, 32), antialias=False), NORMALISE]),
    "v2": v2.Compose([v2.ToImage(), v2.Resize(37), v2.CenterCrop(32), TO_FLOAT, v2.Normalize(MEAN, STD)]),
    "v2 in levels": v2.Compose(
        [v2.Resize((32, 32)), v2.PILToTensor(), v2.ToDtype(torch.float32), v2.Normalize([120] * 3, [60] * 3)]
    ),
    "v2 with masks": v2.Compose(
        [v2.ToImage(), v2.Resize((32, 32)), v2.ToDtype({tv_tensors.Image: torch.float32, "others": None}, scale=True)]
    ),
    "v2 letterbox": v2.Compose([v2.Resize(None, max_size=32), v2.CenterCrop(32), v2.ToImage(), TO_FLOAT]),
    "nested": v1.Compose([v1.Compose([v1.Resize(32), v1.CenterCrop(32)]), v1.ToTensor(), nn.Sequential(NORMALISE)]),
    "normalised twice": v1.Compose([v1.Resize((32, 32)), v1.ToTensor(), NORMALISE, v1.Normalize(0.5, 2)]),
    "weights": models.ResNet50_Weights.IMAGENET1K_V2.transforms(),
    "timm": create_transform(32, interpolation="bicubic"),
    "timm oblong": create_transform((3, 32, 48), crop_pct=0.9),
    "timm squash": create_transform(32, crop_mode="squash"),
    "timm border": create_transform(32, crop_mode="border", crop_pct=0.9),
}
ALBUMENTATIONS = {
    "stretched": [A.Resize(24, 40), A.Normalize(MEAN, STD)],
    "cropped": [A.SmallestMaxSize(224), A.CenterCrop(201, 201), A.Normalize()],
    "letterbox": [A.LongestMaxSize(224), A.PadIfNeeded(224, 224, fill=(114, 20, 200)), A.Normalize()],
    "corner": [A.LongestMaxSize(64), A.PadIfNeeded(64, 64, position="top_left", fill=114), A.Normalize()],
    "corner crop": [A.LongestMaxSize(37), A.CenterCrop(32, 32, True, "top_left"), A.Normalize()],
    "oblong": [A.LongestMaxSize(max_size_hw=(24, 40)), A.PadIfNeeded(24, 40), A.ToFloat()],
    "margin": [A.LongestMaxSize(28), A.PadIfNeeded(33, 33), A.Normalize(0.5, 0.5)],
    "padded last": [A.LongestMaxSize(32), A.Normalize(MEAN, STD), A.PadIfNeeded(32, 32)],
    "padding crop": [A.LongestMaxSize(37), A.CenterCrop(32, 32, pad_if_needed=True), A.Normalize()],
    "in levels": [A.Resize(32, 32), A.HorizontalFlip(p=0), A.Normalize((120,) * 3, (60,) * 3, max_pixel_value=1)],
}


@pytest.mark.filterwarnings("ignore:Anti-alias option")
@pytest.mark.parametrize("name", TORCHVISION)
def test_a_torchvision_pipeline_gives_every_setting(name):
    assert_same_pixels(*resolved(TORCHVISION[name]), TORCHVISION[name])


@pytest.mark.parametrize("name", ALBUMENTATIONS)
def test_an_albumentations_pipeline_gives_every_setting(name):
    pipeline = A.Compose([*ALBUMENTATIONS[name], ToTensorV2()])
    assert_same_pixels(*resolved(pipeline), lambda image: pipeline(image=np.array(image))["image"])


def test_opencvs_cubic_filter_is_within_the_limit_of_the_check():
    pipeline = A.Compose([A.Resize(32, 32, cv2.INTER_CUBIC), A.Normalize(), ToTensorV2()])
    assert_same_pixels(*resolved(pipeline), lambda image: pipeline(image=np.array(image))["image"], limit=2)


@pytest.mark.parametrize(
    ("pipeline", "model", "flags"),
    [
        (nn.Sequential(v1.Resize(36), v1.CenterCrop(32), v1.ConvertImageDtype(torch.float), NORMALISE), bare(), {}),
        (nn.Sequential(v1.Resize((32, 32)), NORMALISE), bare(), {}),
        (models.video.R3D_18_Weights.DEFAULT.transforms(), bare(), {}),
        (A.Compose(ALBUMENTATIONS["stretched"]), bare(), {}),
        (A.Compose(ALBUMENTATIONS["letterbox"]), bare(), {"channel_order": "bgr"}),
        (A.Compose(ALBUMENTATIONS["margin"]), bare(channels=1), {}),
    ],
)
def test_a_pipeline_that_takes_no_photo_is_called_in_its_own_way(pipeline, model, flags):
    spec, steps = resolved(pipeline, model, **flags)
    reference = reference_transform(Recipe(), None, spec, steps, pipeline)
    ours = fit(Picture.of(np.asarray(photo())), steps, spec)
    assert spec.channels == model[0].in_channels
    assert np.abs(ours - as_levels(reference, photo(), steps)).mean() < 0.6


@pytest.mark.parametrize(
    ("pipeline", "flags"),
    [
        (v1.Compose([v1.ToTensor(), v1.Normalize(MEAN, STD)]), {"resize_to": 32}),
        (models.segmentation.FCN_ResNet50_Weights.DEFAULT.transforms(resize_size=32, mean=MEAN, std=STD), {}),
    ],
)
def test_a_pipeline_that_leaves_the_size_open_gets_photos_of_the_input_size(pipeline, flags):
    spec, steps = resolved(pipeline, **flags)
    assert (spec.height, spec.width, steps.mean, steps.std) == (32, 32, MEAN, STD)
    assert_same_pixels(spec, steps, reference_transform(Recipe(), None, spec, steps, pipeline, locates=True))


def test_the_transform_overrides_the_model_and_flags_override_both(caplog):
    caplog.set_level(logging.INFO, "deploykit")
    _, steps = resolved(TORCHVISION["v1"], TinyResNet(), std=(1, 1, 1))
    assert (steps.resize, steps.interpolation, steps.mean) == ((37, 37), "bilinear", MEAN)
    assert steps.std == (1, 1, 1)
    assert caplog.messages[-1] == (
        "Read from the transform: resize to cover 37x37 (bilinear), centre crop 32x32, "
        "mean 0.4 0.5 0.6, std 0.2 0.25 0.3."
    )


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("size", [(3, 32, 32), (3, 32, 48)])
def test_a_models_own_pipeline_changes_none_of_its_settings(mode, size):
    model = TinyResNet()
    model.pretrained_cfg |= {"input_size": size, "crop_mode": mode, "mean": timm.data.OPENAI_CLIP_MEAN}
    pipeline = create_transform(**timm.data.resolve_data_config(model.pretrained_cfg))
    assert resolved(pipeline, model) == resolved(None, model)


@pytest.mark.parametrize(
    ("pipeline", "step"),
    [
        (create_transform(32, is_training=True), "RandomResizedCropAndInterpolation"),
        (v1.Compose([lambda image: image, v1.Resize((32, 32)), v1.ColorJitter(0.4), v1.ToTensor()]), "ColorJitter"),
        (A.Compose([A.Resize(32, 32), A.HorizontalFlip(), A.Normalize()]), "HorizontalFlip"),
    ],
)
def test_a_random_step_is_named(pipeline, step):
    with pytest.raises(UsageError, match=f"step {step} is random, as for training; give the transform that you eval"):
        resolved(pipeline)


@pytest.mark.parametrize(
    ("transform", "reason"),
    [
        (padded, "padded is not a step"),
        (v1.Compose([v1.Resize((32, 32)), v1.RandomCrop(32), v1.ToTensor()]), "RandomCrop is unknown"),
        (v1.Compose([v1.Resize(32), v1.ToTensor()]), "its size follows the photo's"),
        (v1.Compose([v1.CenterCrop(32), v1.ToTensor()]), "before any resize"),
        (A.Compose([A.Resize(32, 32, cv2.INTER_AREA)]), "only INTER_LINEAR and INTER_CUBIC"),
        (A.Compose([A.LongestMaxSize(32), A.PadIfNeeded(32, 32, position="top_right")]), "in the center or top_left"),
        (A.Compose([A.LongestMaxSize(32), A.Normalize(), A.PadIfNeeded(32, 32, fill=114)]), "that is no colour"),
        (v1.Compose([v1.Resize((32, 32)), NORMALISE, v1.ToTensor()]), "it fails on a photo"),
    ],
)
def test_what_cannot_be_read_leaves_the_settings_as_they_are(transform, reason, caplog):
    caplog.set_level(logging.INFO, "deploykit")
    assert resolved(transform, TinyResNet()) == resolved(None, TinyResNet())
    assert reason in caplog.text


def test_a_pipeline_that_ends_in_whole_numbers_gives_no_mean():
    with pytest.raises(UsageError, match=r"give `mean=\(R, G, B\)`, `std=\(R, G, B\)`"):
        resolved(A.Compose([A.Resize(32, 32), ToTensorV2()]))


@pytest.mark.parametrize(("height", "width", "colour"), [(224, 224, None), (25, 40, (114, 20, 200))])
def test_the_letterbox_flag_is_pillows_pad(height, width, colour):
    spec, steps = resolved(**FLAGS | {"input_size": (height, width)}, letterbox=True, pad_colour=colour)
    assert_same_pixels(spec, steps, lambda image: padded(image, (width, height), colour), limit=0.1)


@pytest.mark.parametrize("library", ["Pillow", "albumentations"])
def test_an_exact_half_is_rounded_as_the_library_rounds_it(library):
    pipeline = A.Compose([A.LongestMaxSize(28), A.PadIfNeeded(28, 28), A.ToFloat()])
    if library == "Pillow":
        spec, steps = resolved(**FLAGS | {"input_size": (28, 28)}, letterbox=True)
    else:
        spec, steps = resolved(pipeline)
    halves = [(h, w) for w in range(30, 400) for h in range(16, w) if 56 * h % w == 0 and 56 * h // w % 2]
    for height, width in halves:
        white = Image.new("RGB", (width, height), "white")
        theirs = ImageOps.pad(white, (28, 28)) if library == "Pillow" else pipeline(image=np.array(white))["image"]
        rows = np.flatnonzero(np.asarray(theirs)[:, 0, 0])
        window = steps.window(height, width, spec)
        assert (-window.top, window.height) == (rows[0], len(rows))


@pytest.mark.parametrize("pad_at", ["corner", "centre"])
def test_a_letterbox_without_antialiasing_is_that_of_yolox_or_of_ultralytics(pad_at):
    def place(height, width):
        scale = min(416 / height, 416 / width)
        if pad_at == "corner":
            return int(height * scale), int(width * scale), 0, 0
        rows, columns = round(height * scale), round(width * scale)
        return rows, columns, -round((416 - rows) / 2 - 0.1), -round((416 - columns) / 2 - 0.1)

    def with_opencv(image):
        rows, columns, top, left = place(image.height, image.width)
        framed = np.full((416, 416, 3), 114, np.uint8)
        framed[-top : rows - top, -left : columns - left] = cv2.resize(np.asarray(image), (columns, rows))
        return (v1.functional.to_tensor(framed) - 0.5) / 0.25

    flags = {"input_size": (416, 416), "pad_colour": (114,) * 3, "antialias": False}
    spec, steps = resolved(**FLAGS | flags, letterbox=True, pad_at=pad_at)
    sizes = [(height, width) for height in range(100, 900, 3) for width in range(100, 900, 7)]
    assert [steps.window(*size, spec) for size in sizes] == [place(*size) for size in sizes]
    assert_same_pixels(spec, steps, with_opencv, limit=0.3)


def test_the_rounding_of_a_letterbox_can_be_chosen():
    def in_corner(image):
        return (v1.functional.to_tensor(ImageOps.pad(image, (32, 32), Image.BILINEAR, centering=(0, 0))) - 0.5) / 0.25

    assert_same_pixels(*resolved(**FLAGS, letterbox=True, pad_at="corner", size_rounding="nearest_by_ratio"), in_corner)


def test_a_known_letterbox_stays_as_it_is_but_for_the_flags_that_are_given():
    pipeline = A.Compose(ALBUMENTATIONS["corner"])
    assert resolved(pipeline, letterbox=True) == resolved(pipeline)
    assert resolved(pipeline, pad_at="centre")[1] == resolved(pipeline)[1].model_copy(update={"pad_at": "centre"})


def test_resize_to_replaces_the_models_crop():
    pipeline = v1.Compose([v1.Resize((24, 40), Image.Resampling.BICUBIC), v1.ToTensor(), NORMALISE])
    assert_same_pixels(*resolved(None, TinyResNet(), resize_to=(24, 40), mean=MEAN, std=STD), pipeline)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"letterbox": True, "resize": 40}, "`resize` and `letterbox` are different resizes"),
        ({"pad_colour": (1, 2, 3)}, "add `letterbox=True`"),
        ({"pad_at": "corner"}, "`pad_at` is given, but nothing is padded; add `letterbox=True`"),
        ({"resize_to": (8, 8)}, "raise `resize_to`"),
    ],
)
def test_flags_that_conflict_are_refused(flags, message):
    with pytest.raises(UsageError, match=message):
        resolved(**FLAGS, **flags)


def test_the_advice_on_padding_gives_its_colour():
    def pixels(**options):
        return np.asarray(ImageOps.pad(photo(), (32, 32), **options), np.float32)[None]

    cropped = np.asarray(ImageOps.fit(photo(), (32, 32)), np.float32)[None]
    assert padding_cause(cropped, pixels(color=(9, 8, 7))).endswith("give `letterbox=True` `pad_colour=(9, 8, 7)`")
    assert padding_cause(pixels(), pixels(color=(9, 8, 7))).endswith("give `pad_colour=(9, 8, 7)`")
    assert padding_cause(cropped, pixels(centering=(0, 0))).endswith('give `letterbox=True` `pad_at="corner"`')
    assert padding_cause(pixels(), pixels(centering=(0, 0))).endswith('give `pad_at="corner"`')
    assert padding_cause(pixels(centering=(0, 0)), pixels()).endswith('give `pad_at="centre"`')
    assert "neither in the centre nor" in padding_cause(cropped, pixels(centering=(1, 1)))
    assert padding_cause(cropped, cropped) is None


def test_a_function_that_pads_is_told_the_flag_that_passes(tmp_path):
    with pytest.raises(GateError, match="the transform pads; give `letterbox=True`"):
        deploykit.export(bare(), transform=padded, out=tmp_path / "b", device="cpu", **FLAGS)
    deploykit.export(bare(), transform=padded, letterbox=True, out=tmp_path / "b", device="cpu", **FLAGS)


def test_a_named_pipeline_needs_no_other_flag(tmp_path, cli):
    (tmp_path / "mine.py").write_text(
        "import albumentations as A\n"
        "val = A.Compose([A.LongestMaxSize(48), A.PadIfNeeded(48, 48, fill=114), A.Normalize()])"
    )
    assert cli("export", "tests.support:tiny_model", "--transform", "mine.py:val").status == 0
    assert Bundle.open(tmp_path / "bundle").manifest.preprocessing.border == (114, 114, 114)

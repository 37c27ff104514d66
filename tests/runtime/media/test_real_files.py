"""Every public file, on both front ends, against a decode that shares no code with ours."""

import csv

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps
from torchvision import transforms

from deploykit import Predictor
from deploykit.common.core.inputs import InputSpec
from deploykit.common.core.sampling import Sampling
from deploykit.common.datasets.folders import walk
from deploykit.common.host.machine import CPU
from deploykit.runtime.media.cpu import CpuFrontEnd
from deploykit.runtime.media.dali import DaliFrontEnd
from tests.support import PREPROCESSING, need

SPEC = InputSpec(height=96, width=96)
STEPS = PREPROCESSING.model_copy(update={"resize": (101, 101)})
AS_IN_TRAINING = transforms.Compose(
    [transforms.Resize(101, transforms.InterpolationMode.BICUBIC), transforms.CenterCrop(96)]
)


@pytest.fixture(scope="module")
def files(shared):
    """Those that the manifests list, which is also what a walk must find."""
    listed = []
    for folder in (shared / "odd-media", shared / "video-clips"):
        with (folder / "MANIFEST.tsv").open() as manifest:
            own = [folder / row["file"] for row in csv.DictReader(manifest, delimiter="\t")]
        assert sorted(walk(folder)) == sorted(own)
        listed += own
    return listed


def photo_by_opencv(path):
    """OpenCV has no HEIC or animated WebP, and turns a photo or reads a palette TIFF only when it drops alpha."""
    if path.suffix == ".heic":
        return pillow_heif.open_heif(path).to_pillow()
    if path.name == "iss634.webp":
        pixels = np.asarray(ImageOps.exif_transpose(Image.open(path)).convert("RGBA"))[..., [2, 1, 0, 3]]
    else:
        pixels = cv2.imread(str(path), cv2.IMREAD_COLOR if path.suffix in (".jpg", ".tiff") else cv2.IMREAD_UNCHANGED)
    values = np.atleast_3d(pixels / np.iinfo(pixels.dtype).max)
    alpha = values[..., 3:] if values.shape[2] == 4 else 1
    rgb = np.broadcast_to(values[..., 2::-1] * alpha + 1 - alpha, (*values.shape[:2], 3))
    return Image.fromarray(np.rint(255 * rgb).astype(np.uint8))


def frames_by_opencv(path):
    capture, frames = cv2.VideoCapture(str(path), cv2.CAP_FFMPEG), []
    aspect = (capture.get(cv2.CAP_PROP_SAR_NUM) or 1) / (capture.get(cv2.CAP_PROP_SAR_DEN) or 1)
    while (frame := capture.read()[1]) is not None:
        frames.append(frame)
    indices = Sampling().indices_for(SPEC, len(frames))
    height, width = frames[0].shape[0], round(frames[0].shape[1] * aspect)
    size = [101 * side // min(height, width) for side in (width, height)]  # in one step, since a second would blur
    return [Image.fromarray(frames[index][..., ::-1]).resize(size) for index in indices], indices


def test_every_file_gives_the_pixels_of_an_independent_decode(files):
    need("nvidia.dali", "dali")
    frontends = [kind(SPEC, STEPS, Sampling(), CPU) for kind in (CpuFrontEnd, DaliFrontEnd)]
    wrong = {}
    for path in files:
        is_video = path.suffix in (".mp4", ".mov", ".mkv", ".webm", ".avi", ".mpg")
        images, indices = frames_by_opencv(path) if is_video else ([photo_by_opencv(path)], None)
        expected = np.array([AS_IN_TRAINING(image) for image in images], int)
        for frontend in frontends:
            loaded = frontend.load([path])
            assert (loaded.errors, loaded.frames.get(0)) == ({}, indices), path
            if (error := np.abs(loaded.blocks[0].pixels - expected).mean(axis=(1, 2, 3)).max()) > 2:
                wrong[path.name, frontend.name] = error
    assert not wrong


@pytest.mark.parametrize("frontend", ["cpu", "dali"])
def test_every_file_predicts(files, float_bundle, frontend):
    need("nvidia.dali", "dali")
    with Predictor(float_bundle, frontend=frontend, device="cpu") as predictor:
        assert [len(result.predictions) for result in predictor.predict_many(files)] == [5] * len(files)

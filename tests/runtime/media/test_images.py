import struct
import warnings
import zlib

import numpy as np
import pytest
import timm
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps
from torchvision import transforms

from deploykit import InputError, Limits, Predictor, UsageError
from deploykit.common.core.inputs import InputSpec
from deploykit.common.core.preprocessing import Preprocessing
from deploykit.common.core.sampling import Sampling
from deploykit.compiler.sources.timm_models import settings_of
from deploykit.runtime.media import image as images
from deploykit.runtime.media.cpu import CpuFrontEnd
from deploykit.runtime.media.resize import Picture, fit
from tests.support import PREPROCESSING, SPEC, encoded, photo


def decode_image(data):
    return images.decode_image(data, Limits()).rgb


def difference(ours, theirs):
    return np.abs(ours.astype(int) - np.asarray(theirs).reshape(ours.shape))


@pytest.mark.parametrize(
    "config",
    [
        {"input_size": (3, 224, 224), "crop_pct": 0.95, "interpolation": "bicubic"},
        {"input_size": (3, 224, 224), "crop_pct": 0.875, "interpolation": "bilinear"},
        {"input_size": (3, 448, 448), "crop_pct": 1.0, "interpolation": "bicubic", "crop_mode": "squash"},
        {"input_size": (3, 96, 160), "crop_pct": 0.9, "interpolation": "lanczos"},
    ],
)
def test_pixels_match_timms_own_transform(config):
    settings = settings_of(config)
    height, width = settings.pop("input_size")
    preprocessing = Preprocessing(**settings, mean=(0, 0, 0), std=(1, 1, 1))
    frontend = CpuFrontEnd(InputSpec(height=height, width=width), preprocessing, Sampling())
    transform = timm.data.create_transform(**config, normalize=False)
    for image in (photo(), photo().transpose(Image.Transpose.ROTATE_90)):
        (ours,) = frontend.read(encoded(image, "PNG")).rows
        # Where the ratio changes, Pillow's rounding can differ by one in places.
        assert difference(ours, transform(image).permute(1, 2, 0)).mean() < (0.02 if preprocessing.keep_ratio else 0.2)


@given(st.integers(1, 200), st.integers(1, 200), st.integers(0, 5))
def test_any_size_matches_torchvision(height, width, margin):
    image = photo().resize((width, height))
    preprocessing = PREPROCESSING.model_copy(update={"resize": (32 + margin,) * 2, "interpolation": "bilinear"})
    theirs = transforms.CenterCrop(32)(transforms.Resize(32 + margin)(image))
    assert difference(fit(Picture.of(np.asarray(image)), preprocessing, SPEC), theirs).max() <= 2


@given(st.integers(1, 200), st.integers(1, 200))
def test_nearest_picks_pillows_pixels(height, width):
    image, preprocessing = (
        photo().resize((width, height)),
        PREPROCESSING.model_copy(update={"interpolation": "nearest"}),
    )
    theirs = transforms.CenterCrop(32)(transforms.Resize(36, transforms.InterpolationMode.NEAREST)(image))
    assert np.array_equal(fit(Picture.of(np.asarray(image)), preprocessing, SPEC), theirs)


def test_a_one_channel_model_gets_pillows_grey():
    ours = fit(Picture.of(np.asarray(photo())), PREPROCESSING, InputSpec(height=32, width=32, channels=1))
    resize = transforms.Resize(36, transforms.InterpolationMode.BICUBIC)
    assert difference(ours, transforms.CenterCrop(32)(resize(photo().convert("L")))).max() <= 1


def test_jpeg_pixels_are_pillows():
    with open(photo().filename, "rb") as file:  # noqa: PTH123
        assert np.array_equal(decode_image(file.read()), photo())


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_exif_orientation_is_applied_once(format, orientation):
    stored, exif = photo().resize((60, 40)), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = encoded(stored, format, exif=exif.tobytes(), **({} if format == "TIFF" else {"quality": 100}))
    stored.info["exif"] = exif.tobytes()
    assert difference(decode_image(data), ImageOps.exif_transpose(stored)).mean() < 4


@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_a_large_jpeg_is_decoded_small_and_little_changes(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = encoded(photo().resize((2001, 1499)), "JPEG", exif=exif)
    spec, steps = InputSpec(height=112, width=112), PREPROCESSING.model_copy(update={"resize": (120, 120)})
    small, whole = images.decode_image(data, Limits(), steps), images.decode_image(data, Limits())
    assert sorted(small.rgb.shape) == [3, 188, 251]
    assert difference(fit(small, steps, spec), fit(whole, steps, spec)).mean() < 2
    assert (
        images.decode_image(data, Limits(), steps.model_copy(update={"antialias": False})).rgb.shape == whole.rgb.shape
    )


@pytest.mark.parametrize(("format", "dtype", "white"), [("TIFF", "u2", 65535), ("PPM", "u2", 65535), ("TIFF", "f4", 1)])
def test_deep_grey_is_scaled(format, dtype, white):
    assert decode_image(encoded((np.array([[0, 0.4, 1]]) * white).astype(dtype), format))[0, :, 0].tolist() == [
        0,
        102,
        255,
    ]


def test_content_decides_the_type(tmp_path):
    (tmp_path / "really a png.MP4").write_bytes(encoded(photo(), "PNG"))
    assert CpuFrontEnd(SPEC, PREPROCESSING, Sampling()).read(tmp_path / "really a png.MP4")[1] is None


def test_a_huge_image_is_refused_from_its_header():
    data = bytearray(encoded(Image.new("L", (1, 1)), "PNG"))
    struct.pack_into(">II", data, 16, 50_000, 50_000)
    struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
    with pytest.raises(
        InputError, match="2,500,000,000 pixels, over the limit of 260,000,000; raise DEPLOYKIT_MAX_IMAGE_P"
    ):
        CpuFrontEnd(SPEC, PREPROCESSING, Sampling()).read(bytes(data))


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_two_hundred_megapixels_are_read_and_pillows_own_limit_is_left_as_it_was(format):
    data, before = encoded(Image.new("L", (16320, 12240), 77), format, compression="packbits"), Image.MAX_IMAGE_PIXELS
    with warnings.catch_warnings(action="error"):
        (pixels,) = CpuFrontEnd(SPEC, PREPROCESSING, Sampling()).read(data).rows
    assert (pixels == 77).all()
    assert before == Image.MAX_IMAGE_PIXELS


def test_limits_can_be_set_by_variables(monkeypatch):
    monkeypatch.setenv("DEPLOYKIT_MAX_IMAGE_BYTES", "1e3")
    with pytest.raises(InputError, match="bytes, over the limit of 1,000"):
        CpuFrontEnd(SPEC, PREPROCESSING, Sampling()).read(photo().filename)
    monkeypatch.setenv("DEPLOYKIT_MAX_IMAGE_BYTES", "plenty")
    with pytest.raises(UsageError, match="DEPLOYKIT_MAX_IMAGE_BYTES is 'plenty'"):
        Limits()


def test_sixteen_bits_are_scaled_and_transparency_is_white():
    assert decode_image(encoded(np.array([[0, 257 * 100, 65535]], np.uint16), "PNG"))[0, :, 0].tolist() == [0, 100, 255]
    assert decode_image(encoded(Image.new("RGBA", (1, 1), (9, 9, 9, 0)), "PNG")).tolist() == [[[255, 255, 255]]]


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: b"", "is empty"),
        (lambda: b"just some words in a text file", "not a photo or video"),
        (lambda: encoded(photo(), "JPEG")[:9000], "truncated"),
        (lambda: b"\x89PNG" + bytes(40), "header is damaged"),
        (lambda: "nowhere.jpg", "No such file"),
        (lambda: np.zeros((3, 8, 8), np.uint8), r"shape \(3, 8, 8\)"),
        (lambda: np.zeros((8, 8, 3)), "float64"),
        (lambda: 7, "not a path"),
    ],
)
def test_a_bad_input_is_refused_with_its_cause(make, reason):
    with pytest.raises(InputError, match=reason):
        CpuFrontEnd(SPEC, PREPROCESSING, Sampling()).read(make())


@pytest.mark.parametrize(("mode", "width", "height"), [("RGB", 0, 0), ("F", 0, 0), ("L", 5, 0)])
def test_a_pil_image_without_pixels_is_refused(float_bundle, mode, width, height):
    with (
        Predictor(float_bundle, device="cpu") as predictor,
        pytest.raises(InputError, match=f"<image>: has no pixels: its size is {width}x{height}"),
    ):
        predictor.predict(Image.new(mode, (width, height)))

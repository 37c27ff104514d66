"""What keeps DALI fast and right: quick headers, colour standards, and bounds on what is held."""

import io
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from PIL.JpegImagePlugin import JpegImageFile

from deploykit import Limits
from deploykit.common.core.inputs import InputSpec
from deploykit.common.core.sampling import Sampling
from deploykit.common.host.machine import CPU
from deploykit.runtime.media import dali, dali_pipeline
from deploykit.runtime.media.colour_standards import correction_to
from deploykit.runtime.media.cpu import CpuFrontEnd
from deploykit.runtime.media.dali_requests import request_for_ordinary_jpeg
from deploykit.runtime.media.jpeg import upright_size
from tests.support import PREPROCESSING, encoded, need, photo, write_video

SPEC = InputSpec(height=32, width=32, max_batch=8)
SMALL = photo().resize((60, 40))


def turned(orientation, endian="<", **options):
    exif = Image.Exif()
    exif.endian = endian
    exif[ExifTags.Base.Make], exif[ExifTags.Base.Orientation] = "A camera", orientation
    return encoded(SMALL, "JPEG", exif=exif, **options)


def size_by_pillow(data):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(data))).size[::-1]


@pytest.mark.parametrize("endian", "<>")
@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_quick_header_gives_pillows_upright_size(orientation, endian):
    data = turned(orientation, endian, progressive=orientation % 2, comment="a note")
    assert upright_size(data) == size_by_pillow(data)


def test_the_quick_header_reads_real_photos(shared):
    photos = [path.read_bytes() for path in sorted((shared / "imagenet-sample").glob("*.JPEG"))[:300]]
    assert len(photos) == 300
    sizes = {data: upright_size(data) for data in photos}
    assert sum(size is None for size in sizes.values()) < 30
    assert all(size == size_by_pillow(data) for data, size in sizes.items() if size)


def header_by_pillow(data):
    """The upright size from the header alone, or None if Pillow cannot read it."""
    try:
        with warnings.catch_warnings(action="error"):  # of damaged EXIF
            image = JpegImageFile(io.BytesIO(data))
            is_sideways = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    except Exception:
        return None
    return image.size if is_sideways else image.size[::-1]


@pytest.mark.parametrize("endian", "<>")
def test_a_damaged_header_gives_pillows_size_or_is_left_to_pillow(endian):
    data = turned(6, endian)
    end = data.index(b"\xff\xda") + 4
    assert {upright_size(data[:at]) for at in range(end)} == {None}
    sizes = set()
    for at, value in product(range(end), (0, 1, 3, 0xC0, 0xFF)):
        damaged = data[:at] + bytes([value]) + data[at + 1 :]
        if (size := upright_size(damaged)) and (expected := header_by_pillow(damaged)):
            assert size == expected, (at, value)
            sizes.add(size)
    assert {(60, 40), (40, 60), (60, 296)} <= sizes  # unharmed, no longer turned, and of another height


@pytest.mark.parametrize(
    "data",
    [
        encoded(SMALL.convert("CMYK"), "JPEG"),
        encoded(SMALL, "JPEG", xmp=b'<x tiff:Orientation="6"/>'),
        encoded(SMALL, "JPEG")[:-20],
        encoded(SMALL, "JPEG") * 5,
        encoded(SMALL, "PNG"),
    ],
    ids=["cmyk", "turned by xmp", "cut", "motion jpeg", "png"],
)
def test_what_is_not_ordinary_takes_the_careful_way(data):
    assert request_for_ordinary_jpeg(data, Limits()) is None


def test_the_quick_way_keeps_the_limits():
    data = encoded(SMALL, "JPEG")
    assert request_for_ordinary_jpeg(data, Limits()) is not None
    assert request_for_ordinary_jpeg(data, Limits(image_pixels=2000)) is None
    assert request_for_ordinary_jpeg(data, Limits(image_bytes=100)) is None


def test_the_correction_gives_bt709s_red_and_leaves_grey_alone():
    # BT.709's pure red is Y 0.2126, Cb -0.1146 and Cr 0.5. BT.601's published equations decode that to:
    misread = [0.2126 + 1.402 * 0.5, 0.2126 + 0.344136 * 0.1146 - 0.714136 * 0.5, 0.2126 - 1.772 * 0.1146]
    np.testing.assert_allclose(correction_to("BT.709") @ misread, [1, 0, 0], atol=1e-3)
    np.testing.assert_allclose(correction_to("BT.709") @ [7, 7, 7], [7, 7, 7])


@pytest.fixture
def frontend():
    need("nvidia.dali", "dali")
    return dali.DaliFrontEnd(SPEC, PREPROCESSING, Sampling(), CPU)


def test_wrong_colours_fail_the_video_trial_and_the_cpu_front_end_answers(frontend, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(dali_pipeline, "correction_to", lambda _: np.eye(3))
    path = write_video(tmp_path / "a.webm", 10, "libvpx-vp9", size=(256, 192), colorspace=1)
    expected = CpuFrontEnd.like(frontend).load([path]).blocks[0].pixels
    np.testing.assert_array_equal(frontend.load([path]).blocks[0].pixels, expected)
    assert "on a trial of BT.709 video, its pixels are off" in caplog.text


def test_large_photos_are_decoded_before_the_batch_is_full(frontend, monkeypatch):
    data = encoded(SMALL, "JPEG")
    monkeypatch.setattr(dali, "MAX_BYTES_HELD", 3 * len(data))
    assert [list(block.owners) for block in frontend.load([data] * 7).blocks] == [[0, 1, 2], [3, 4, 5], [6]]


def test_two_batches_are_in_dali_at_once(frontend, monkeypatch):
    from nvidia.dali import Pipeline

    both_inside, run = threading.Barrier(2, timeout=60), Pipeline.run

    def run_with_the_other(pipeline, **inputs):
        both_inside.wait()
        return run(pipeline, **inputs)

    monkeypatch.setattr(Pipeline, "run", run_with_the_other)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(frontend.load, [[encoded(SMALL, "JPEG")]] * 2)
    np.testing.assert_array_equal(first.blocks[0].pixels, second.blocks[0].pixels)
    assert both_inside.broken is False

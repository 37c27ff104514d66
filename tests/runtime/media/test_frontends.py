"""What every front end must do, and what is particular to DALI."""

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from torchvision import transforms

from deploykit import Predictor, UnavailableError
from deploykit.common.core.inputs import InputSpec, on_host
from deploykit.common.core.sampling import Sampling
from deploykit.common.host.machine import CPU, Device
from deploykit.runtime.media.cpu import CpuFrontEnd
from deploykit.runtime.media.dali import DaliFrontEnd
from tests.support import PREPROCESSING, encoded, need, photo, write_video

SPEC = InputSpec(height=96, width=96, max_batch=4)
STEPS = PREPROCESSING.model_copy(update={"resize": (101, 101)})
LETTERBOX = {
    "resize": (96, 96),
    "border": (114, 20, 200),
    "size_rounding": "nearest_by_ratio",
    "border_rounding": "nearest",
}
DEVICES = [pytest.param(CPU, id="cpu"), pytest.param(Device("cuda"), id="cuda", marks=pytest.mark.gpu)]


def make(kind, device=CPU, spec=SPEC, steps=STEPS):
    if kind is DaliFrontEnd:
        need("nvidia.dali", "dali")
    return kind(spec, steps, Sampling(), device)


@pytest.fixture(params=DEVICES)
def dali(request):
    return make(DaliFrontEnd, request.param)


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(params=[CpuFrontEnd, DaliFrontEnd], ids=["cpu-front-end", "dali"])
def frontend(request, device):
    return make(request.param, device)


def rows_of(loaded):
    rows = {}
    for block in loaded.blocks:
        pixels = on_host(block.pixels)
        for owner, row in zip(block.owners, pixels, strict=True):
            rows.setdefault(owner, []).append(row.astype(int))
    return rows


def as_in_training(image, interpolation=transforms.InterpolationMode.BICUBIC):
    return np.asarray(transforms.CenterCrop(96)(transforms.Resize(101, interpolation)(image.convert("RGB"))))


def test_seven_files_in_batches_of_four_give_seven_right_results(frontend, tmp_path, caplog):
    sizes = [(640, 427), (427, 640), (333, 500), (101, 101), (50, 70), (1280, 300), (102, 101)]
    paths = [tmp_path / f"{number}.jpg" for number in range(7)]
    for size, path in zip(sizes, paths, strict=True):
        photo().resize(size).save(path, quality=95)
    rows = rows_of(frontend.load(paths))
    assert {position: len(own) for position, own in rows.items()} == dict.fromkeys(range(7), 1)
    for position, path in enumerate(paths):
        assert np.abs(rows[position][0] - as_in_training(Image.open(path))).mean() < 1
    assert "CPU front end" not in caplog.text


def test_every_exif_orientation_comes_out_upright(frontend, tmp_path, caplog):
    paths = [tmp_path / f"{orientation}.jpg" for orientation in range(1, 9)]
    for orientation, path in enumerate(paths, 1):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        photo().save(path, exif=exif)
    rows = rows_of(frontend.load(paths))
    for position, path in enumerate(paths):
        (row,) = rows[position]
        assert np.abs(row - as_in_training(ImageOps.exif_transpose(Image.open(path)))).mean() < 1
    assert "CPU front end" not in caplog.text


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_one_damaged_file_among_five_gives_four_results_and_one_error(frontend, format):
    good = encoded(photo(), format)
    for _ in range(2):  # a failure must not spoil the next batch
        loaded = frontend.load([good, good, good[: len(good) // 2], good, good])
        assert (sorted(rows_of(loaded)), list(loaded.errors)) == ([0, 1, 3, 4], [2])
        assert "truncated" in loaded.errors[2].reason


def test_what_dali_cannot_decode_goes_through_the_cpu_front_end_alone(dali, caplog):
    others = [encoded(photo(), "GIF"), encoded(photo().convert("CMYK"), "JPEG"), np.asarray(photo())]
    loaded = dali.load([encoded(photo(), "JPEG"), *others, encoded(photo(), "BMP")])
    assert [list(block.owners) for block in loaded.blocks] == [[0, 4], [1, 2, 3]]
    assert np.array_equal(loaded.blocks[1].pixels, make(CpuFrontEnd).load(others).blocks[0].pixels)
    assert "go through the CPU front end: it is GIF" in caplog.text


@pytest.mark.parametrize(
    ("name", "settings", "by_dali"),
    [
        ("vp9.webm", {"codec": "libvpx-vp9", "options": {"g": "15"}}, {"cpu", "cuda"}),
        ("h264.mp4", {}, {"cuda"}),
        ("bt709.webm", {"codec": "libvpx-vp9", "colorspace": 1}, {"cpu", "cuda"}),
        ("bt2020.webm", {"codec": "libvpx-vp9", "colorspace": 9}, set()),
    ],
)
def test_a_video_gives_the_cpu_front_ends_frames(dali, tmp_path, caplog, name, settings, by_dali):
    path = write_video(tmp_path / name, size=(256, 192), **settings)
    ours, theirs = dali.load([path]), make(CpuFrontEnd).load([path])
    assert ours.frames == theirs.frames == {0: Sampling().indices(60)}
    differences = np.abs(np.array(rows_of(ours)[0]) - rows_of(theirs)[0]).mean(axis=(1, 2, 3))
    assert differences.max() < 3  # a neighbouring frame is off by more than 10
    assert ("CPU front end" not in caplog.text) == (dali.device.kind in by_dali)


@pytest.mark.parametrize("count", [3, 60])
def test_dali_gives_the_same_clips_and_crops(device, tmp_path, caplog, count):
    need("nvidia.dali", "dali")
    path = write_video(tmp_path / "a.webm", count, "libvpx-vp9", size=(256, 192))
    settings = SPEC.model_copy(update={"frames": 4}), STEPS, Sampling(segments=4, clips=2, crops=3), device
    ours, theirs = (np.array(rows_of(kind(*settings).load([path]))[0]) for kind in (DaliFrontEnd, CpuFrontEnd))
    assert ours.shape == theirs.shape == (6, 4, 96, 96, 3)
    assert np.abs(ours - theirs).mean(axis=(2, 3, 4)).max() < 3
    assert "CPU front end" not in caplog.text


@pytest.mark.parametrize(
    ("channels", "changes"),
    [(1, {}), (3, {"interpolation": "bilinear", "antialias": False}), (3, {"resize": (96, 120), "keep_ratio": False})],
)
def test_dali_follows_the_bundles_preprocessing(device, channels, changes):
    spec, steps = SPEC.model_copy(update={"channels": channels}), STEPS.model_copy(update=changes)
    ours, theirs = (make(kind, device, spec, steps).load([photo().filename]) for kind in (DaliFrontEnd, CpuFrontEnd))
    assert np.abs(rows_of(ours)[0][0] - rows_of(theirs)[0][0]).mean() < 1


@pytest.mark.parametrize(("mode", "colour"), [("RGB", (114, 20, 200)), ("L", (90,))])
@pytest.mark.parametrize(("pad_at", "centering"), [("centre", (0.5, 0.5)), ("corner", (0, 0))])
def test_a_letterbox_is_pillows_pad(frontend, mode, colour, pad_at, centering, caplog):
    steps = STEPS.model_copy(update=LETTERBOX | {"border": colour, "pad_at": pad_at})
    spec = SPEC.model_copy(update={"channels": len(colour)})
    images = [photo().resize(size) for size in [(640, 420), (333, 500), (96, 96), (50, 71), (900, 30)]]
    loaded = make(type(frontend), frontend.device, spec, steps).load([encoded(image, "PNG") for image in images])
    for position, (ours,) in rows_of(loaded).items():
        expected = ImageOps.pad(images[position].convert(mode), (96, 96), color=colour, centering=centering)
        assert np.abs(ours - np.atleast_3d(expected)).mean() < 1
    assert not loaded.errors
    assert "CPU front end" not in caplog.text


@pytest.mark.parametrize("resize", [(96, 96), (107, 107), (80, 80)])
def test_dali_gives_a_video_the_same_border(device, tmp_path, caplog, resize):
    need("nvidia.dali", "dali")
    path = write_video(tmp_path / "a.webm", 12, "libvpx-vp9", size=(256, 160), colorspace=1)  # BT.709
    steps = STEPS.model_copy(update=LETTERBOX | {"resize": resize})
    settings = SPEC.model_copy(update={"frames": 4}), steps, Sampling(segments=4, crops=3), device
    ours, theirs = (np.array(rows_of(kind(*settings).load([path]))[0]) for kind in (DaliFrontEnd, CpuFrontEnd))
    assert (ours[:, :, 0] == steps.border).all()
    assert np.abs(ours - theirs).mean(axis=(2, 3, 4)).max() < 3
    assert "CPU front end" not in caplog.text


def test_a_filter_that_dali_lacks_is_refused():
    with pytest.raises(UnavailableError, match="no box filter"):
        make(DaliFrontEnd, steps=STEPS.model_copy(update={"interpolation": "box"}))


def test_predictions_agree_across_front_ends(float_bundle, photos, tmp_path, device):
    need("nvidia.dali", "dali")
    inputs = [*sorted(photos.iterdir())[:9], write_video(tmp_path / "a.mp4")]
    with (
        Predictor(float_bundle, frontend="dali", device=str(device)) as ours,
        Predictor(float_bundle, frontend="cpu", device="cpu") as theirs,
    ):
        for mine, expected in zip(ours.predict_many(inputs, 1), theirs.predict_many(inputs, 1), strict=True):
            assert (mine.input, mine.frames) == (expected.input, expected.frames)
            assert mine.predictions[0].score == pytest.approx(expected.predictions[0].score, abs=0.05)

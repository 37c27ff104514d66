"""Colours, turns and pixel shapes. The references are the standards' formulas and an upright twin."""

from fractions import Fraction

import av
import numpy as np
import pytest

from deploykit import Limits
from deploykit.common.core.inputs import InputSpec
from deploykit.common.core.sampling import Sampling
from deploykit.runtime.media.cpu import CpuFrontEnd
from deploykit.runtime.media.resize import Picture, fit
from deploykit.runtime.media.video import Video
from tests.support import PREPROCESSING, SPEC, all_frames, write_video

LUMA_WEIGHTS = {6: (0.299, 0.114), 1: (0.2126, 0.0722), 9: (0.2627, 0.0593)}  # BT.601, BT.709, BT.2020


def first_picture(path, reduce_for=None):
    (picture,), _ = Video(path, Limits(), lambda picture: picture, reduce_for).sample(lambda _: [0])
    return picture


@pytest.mark.parametrize("size", [(64, 64), (1280, 720)], ids=["whole", "reduced"])
@pytest.mark.parametrize("bits", [8, 10])
@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize("matrix", LUMA_WEIGHTS)
def test_colours_follow_the_streams_own_matrix_and_range(tmp_path, matrix, full_range, bits, size):
    colour, (red, blue) = np.array([230, 30, 60]), LUMA_WEIGHTS[matrix]
    luma = colour @ [red, 1 - red - blue, blue]
    chroma = np.array([(colour[2] - luma) / (2 - 2 * blue), (colour[0] - luma) / (2 - 2 * red)])
    codes = [luma, *(128 + chroma)] if full_range else [16 + luma * 219 / 255, *(128 + chroma * 224 / 255)]
    frame = av.VideoFrame(*size, "yuv420p" if bits == 8 else "yuv420p10le")
    for plane, code in zip(frame.planes, codes, strict=True):
        np.frombuffer(plane, np.uint8 if bits == 8 else np.uint16)[:] = round(code * 2 ** (bits - 8))
    with av.open(tmp_path / "a.mp4", "w") as container:
        stream = container.add_stream(
            "libx264", options={"qp": "0"}, width=size[0], height=size[1], pix_fmt=frame.format.name
        )
        frame.colorspace = stream.codec_context.colorspace = matrix
        frame.color_range = stream.codec_context.color_range = 1 + full_range
        container.mux([*stream.encode(frame), *stream.encode()])
    assert np.abs(first_picture(tmp_path / "a.mp4", PREPROCESSING).rgb - colour).max() <= 3


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_a_turned_video_gives_the_pixels_of_its_upright_twin(tmp_path, turns, mirrored):
    path = write_video(tmp_path / "a.mp4", count=2, matrix=(90 * turns, mirrored))
    upright, picture = np.rot90(all_frames(path)[0], turns), first_picture(path)
    assert np.array_equal(picture.rgb, upright[:, ::-1] if mirrored else upright)
    assert (picture.height, picture.width) == upright.shape[:2]


@pytest.mark.parametrize(("degrees", "shown"), [(0, (64, 192)), (90, (192, 64))])
def test_wide_pixels_are_widened_before_the_turn(tmp_path, degrees, shown):
    picture = first_picture(
        write_video(tmp_path / "a.mp4", count=2, matrix=(degrees, False), sample_aspect_ratio=Fraction(2))
    )
    assert (picture.height, picture.width) == shown


def test_a_large_frame_is_reduced_as_it_is_converted_and_little_changes(tmp_path):
    path = write_video(tmp_path / "a.mp4", count=1, size=(1280, 720))
    spec, steps = InputSpec(height=224, width=224), PREPROCESSING.model_copy(update={"resize": (235, 235)})
    reduced = first_picture(path, steps)
    assert reduced.rgb.shape == (360, 640, 3)
    assert np.abs(fit(reduced, steps, spec).astype(int) - fit(Picture.of(all_frames(path)[0]), steps, spec)).mean() < 2


def test_three_crops_of_two_clips_come_in_order():
    frames = np.random.default_rng(0).integers(0, 256, (8, 32, 64, 3), np.uint8)
    steps, sampling = PREPROCESSING.model_copy(update={"resize": (32, 32)}), Sampling(segments=2, clips=2, crops=3)
    rows, indices, _ = CpuFrontEnd(SPEC.model_copy(update={"frames": 2}), steps, sampling).read(frames)
    assert indices == (1, 5, 3, 7)
    assert np.array_equal(
        rows, [frames[clip, :, left : left + 32] for left in (0, 16, 32) for clip in ([1, 5], [3, 7])]
    )

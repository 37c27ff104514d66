import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import functional

from deploykit.common.core.inputs import InputSpec
from deploykit.common.core.sampling import Sampling
from tests.support import PREPROCESSING


@given(st.integers(8, 700), st.integers(8, 700), st.integers(16, 64), st.integers(0, 9))
def test_window_is_torchvisions_resize_and_centre_crop(height, width, crop, margin):
    resize = crop + margin
    preprocessing = PREPROCESSING.model_copy(update={"resize": (resize, resize)})
    window = preprocessing.window(height, width, InputSpec(height=crop, width=crop))
    resized = functional.resize(Image.new("L", (width, height)), resize)
    assert (window.width, window.height) == resized.size
    resized.putpixel((window.left, window.top), 255)
    assert functional.center_crop(resized, crop).getpixel((0, 0)) == 255


@given(
    st.integers(1, 5000), st.integers(1, 5000), st.integers(1, 64), st.integers(1, 64), st.integers(0, 9), st.booleans()
)
def test_three_crops_lie_inside_and_reach_both_ends(height, width, rows, columns, margin, keep_ratio):
    steps = PREPROCESSING.model_copy(update={"resize": (rows + margin, columns + margin), "keep_ratio": keep_ratio})
    first, middle, last = (
        steps.window(height, width, InputSpec(height=rows, width=columns), place) for place in (0, 0.5, 1)
    )
    assert 0 <= first.top <= middle.top <= last.top <= last.height - rows
    assert 0 <= first.left <= middle.left <= last.left <= last.width - columns
    assert (first.top, last.top + rows) == (0, last.height) or (first.left, last.left + columns) == (0, last.width)


@pytest.mark.parametrize(
    ("fields", "count", "expected"),
    [
        ({}, 80, (5, 15, 25, 35, 45, 55, 65, 75)),
        ({}, 3, (0, 0, 0, 1, 1, 2, 2, 2)),
        ({"segments": 2, "frames_per_segment": 3}, 22, (4, 5, 6, 15, 16, 17)),
        ({"segments": 2, "clips": 2}, 40, (5, 25, 15, 35)),
        ({"segments": 1, "frames_per_segment": 3, "stride": 5, "clips": 2}, 50, (10, 15, 20, 30, 35, 40)),
        ({"segments": 1, "frames_per_segment": 4, "stride": 2}, 4, (0, 2, 3, 3)),
    ],
)
def test_sampling_as_worked_by_hand(fields, count, expected):
    assert Sampling(**fields).indices(count) == expected


SAMPLINGS = st.builds(
    Sampling, **dict.fromkeys(("segments", "frames_per_segment", "stride", "clips"), st.integers(1, 9))
)
COUNTS = st.integers(1, 40) | st.integers(1, 10**7)


@given(SAMPLINGS, COUNTS, st.none() | st.floats(0, 1, exclude_max=True))
def test_clips_are_full_in_range_and_stay_in_their_segments(sampling, count, draw):
    indices = sampling.indices(count, None if draw is None else lambda: draw)
    runs = np.reshape(indices, (sampling.clips if draw is None else 1, sampling.segments, sampling.frames_per_segment))
    assert 0 <= runs.min() <= runs.max() < count
    assert (np.diff(runs, axis=1) >= 0).all()
    if count > sampling.reach:
        assert (np.diff(runs) == sampling.stride).all()
    if count >= sampling.segments * sampling.reach:
        bounds = np.arange(sampling.segments + 1) * count // sampling.segments
        assert ((runs[..., 0] >= bounds[:-1] - 1) & (runs[..., -1] <= bounds[1:])).all()


@given(st.integers(1, 64), COUNTS)
def test_an_image_model_gets_each_frame_once(segments, count):
    indices = Sampling(segments=segments).indices_for(InputSpec(height=1, width=1), count)
    assert list(indices) == sorted(set(indices))
    assert len(indices) == min(count, segments)


def test_a_recipe_changes_the_models_sampling_field_by_field_but_its_shape_as_a_whole():
    own = Sampling(segments=1, frames_per_segment=16, stride=2, clips=5)
    assert Sampling(clips=1).over(own) == own.model_copy(update={"clips": 1})
    assert Sampling(segments=8).over(own).frames == Sampling(frames_per_segment=8).over(Sampling()).frames == 8

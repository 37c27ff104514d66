from pathlib import Path

import numpy as np
from PIL import Image

from deploykit.bundle.reader import Bundle
from deploykit.cli.pictures import PictureWriter
from deploykit.results import Result
from tests.support import all_frames, write_video

FORMAT_1 = Path(__file__).parents[1] / "formats/1/bundle"


def test_with_keyframes_the_frame_that_a_result_names_is_the_one_drawn(tmp_path):
    """A window that holds no keyframe keeps its exact frames."""
    video = write_video(tmp_path / "clip.mp4", 20, options={"x264-params": "keyint=30:scenecut=0"})
    detector = Bundle.open(FORMAT_1).with_keyframes(True).manifest.model_copy(update={"places": (1,)})
    PictureWriter(detector, tmp_path / "drawn", None, []).write(Result(str(video), (), frames=(12,)))
    picture = np.asarray(Image.open(tmp_path / "drawn/clip.000012.jpg"), int)
    differences = [np.abs(picture - frame).mean() for frame in all_frames(video)]
    assert np.argmin(differences) == 12

import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from deploykit import Predictor
from deploykit.cli.pictures import PictureNames, PictureWriter
from deploykit.common.bundle.reader import Bundle
from deploykit.common.core.outputs import Meaning
from deploykit.results import Result
from deploykit.runtime.media.container import OpenVideo
from tests.support import all_frames, write_video

FORMAT_1 = Path(__file__).parents[1] / "formats/1/bundle"


@pytest.fixture
def predict(cli, segmenter_bundle):
    return lambda *arguments: cli("predict", *arguments, "-b", segmenter_bundle, "--device", "cpu")


def put(path, colour="red"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (64, 48), colour).save(path, "PNG" if str(path).endswith(".png") else "JPEG")


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_with_keyframes_the_frame_that_a_result_names_is_the_one_drawn(tmp_path):
    """A window that holds no keyframe keeps its exact frames."""
    video = write_video(tmp_path / "clip.mp4", 20, options={"x264-params": "keyint=30:scenecut=0"})
    manifest = Bundle.open(FORMAT_1).with_keyframes(True).manifest
    detector = manifest.model_copy(update={"meaning": Meaning("detection", 10, locations=(1,))})
    with closing(PictureWriter(detector, tmp_path / "drawn", None, [])) as writer:
        for frame in (12, 3):
            writer.write(Result(str(video), (), frames=(frame,)))
            picture = np.asarray(Image.open(tmp_path / f"drawn/clip.{frame:06}.jpg"), int)
            assert np.argmin([np.abs(picture - each).mean() for each in all_frames(video)]) == frame


@pytest.mark.parametrize(
    "command",
    [
        "new/a.jpg old/b.jpg --draw old",
        "new --draw old",
        "new --masks old",
        "new --masks links",
        "links/b.jpg --draw links",
        "clip.mp4 --masks old",
    ],
)
def test_a_users_file_is_never_replaced(predict, command):
    for name in ("new/a.jpg", "new/b.jpg", "old/b.jpg", "old/b.png", "old/clip.000000.png"):
        put(name)
    write_video(Path("clip.mp4"), 2)
    Path("links").mkdir()
    for name in ("b.jpg", "b.png"):
        Path("links", name).symlink_to(f"../old/{name}")
    before, run = files(), predict(*command.split())
    assert (run.status, "another folder" in run.err, files()) == (2, True, before)


def test_a_second_run_replaces_its_own_pictures_unless_one_was_corrected(predict):
    command = ("a.jpg", "--draw", "out", "--masks", "out")
    for colour in ("red", "blue"):
        put("a.jpg", colour)
        before = files()
        assert predict(*command).status == 0
        assert all(content != before.get(path) for path, content in files().items() if path.parent.name == "out")
    assert sorted(path.name for path in Path("out").iterdir()) == ["a.jpg", "a.png"]

    with Image.open("out/a.png") as mask:
        mask.putpixel((0, 0), 9)
        (notes := PngInfo()).add_text("Comment", mask.info["Comment"])  # as an editor keeps it
        mask.save("out/a.png", pnginfo=notes)
    before = files()
    assert ("was changed since" in predict(*command).err, files()) == (True, before)


def test_each_input_and_frame_gets_a_file_whatever_its_name(predict):
    long = "é" * 124
    names = ["<>.jpg", "clip.000001.jpg", "A.jpg", "a.jpg", "a-2.jpg", "a.png", f"{long}1.jpg", f"{long}2.jpg", "-"]
    for name in names:
        put(f"in/{name}")
    for name in ("clip", long):
        shutil.copy(write_video(Path("made.mp4"), 2), f"in/{name}.mp4")
    assert predict("in", "--masks", "masks", "--draw", "drawn").status == 0
    assert [len(list(Path(folder).iterdir())) for folder in ("masks", "drawn")] == [len(names) + 4] * 2


def test_a_name_that_is_taken_is_found_without_trying_all_earlier_numbers(monkeypatch, caplog):
    tried, take = [], PictureNames._take
    monkeypatch.setattr(PictureNames, "_take", lambda own, stem: tried.append(stem) or take(own, stem))
    names = PictureNames()
    assert len({names.of(f"{number}/image.jpg") for number in range(100)}) == len(tried) == 100
    assert "called image-100" in caplog.text


def test_drawing_a_timeline_costs_one_more_pass(predict, monkeypatch):
    decoded, decode = [], OpenVideo.decode
    monkeypatch.setattr(OpenVideo, "decode", lambda own, packet: decoded.append(1) or decode(own, packet))
    write_video(Path("a.ts"), 50)
    assert predict("a.ts", "--window", 0.4, "--draw", "drawn").status == 0
    assert len(decoded) < 3.1 * 50  # one pass finds the frames' times, and one feeds the network


def test_each_mask_has_the_size_of_its_own_frame(predict, segmenter_bundle):
    parts = [write_video(Path("a.ts"), 8, size=size).read_bytes() for size in ((96, 64), (128, 96))]
    Path("a.ts").write_bytes(b"".join(parts))
    with Predictor(segmenter_bundle, device="cpu") as predictor:
        result = predictor.predict("a.ts")
    assert [mask.shape for mask in result.mask] == [(64, 96)] * 4 + [(96, 128)] * 4
    assert sum(each.score for each in result.predictions) == pytest.approx(1)
    assert predict("a.ts", "--masks", "masks").status == 0
    for path, mask in zip(sorted(Path("masks").iterdir()), result.mask, strict=True):
        assert np.array_equal(Image.open(path), mask)

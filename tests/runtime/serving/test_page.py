"""In headless Chromium."""

import base64
import io

import numpy as np
import pytest
from PIL import Image

import deploykit
from deploykit.common.bundle.reader import Bundle
from tests.server import serving
from tests.shapes import scene
from tests.support import tiny_model, write_frames

DROP = """bytes => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], "<i>dropped</i>.jpg"));
    document.getElementById("drop").dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
}"""


def test_a_dropped_file_shows_its_classes_as_bars_and_labels_stay_text(page, photos, tmp_path):
    bundle = deploykit.export(tiny_model(), labels=[f"<i>{number}</i>" for number in range(10)], out=tmp_path / "b")
    expected = deploykit.Predictor(bundle, device="cpu").predict(photos / "00.jpg").predictions
    with serving(bundle, "--token", "sesame") as server:
        page.goto(f"http://127.0.0.1:{server.port}")
        page.set_input_files("#files", photos / "00.jpg")
        page.fill("#token", "sesame")  # it shows once the server has asked
        page.evaluate(DROP, list((photos / "00.jpg").read_bytes()))
        page.wait_for_selector(".row")
        assert page.locator(".label").all_inner_texts() == [entry.label for entry in expected]
        widths = [bar.bounding_box()["width"] for bar in page.locator(".bar").all()]
        assert widths == pytest.approx([widths[0] * entry.score / expected[0].score for entry in expected], abs=1.1)
        assert page.locator("i").count() == 0

        page.set_input_files("#files", {"name": "a.txt", "mimeType": "text/plain", "buffer": b"words"})
        page.get_by_text("is not a photo or video").wait_for()


def test_a_box_lies_on_its_object_and_a_mask_on_its_photo(page, detector_bundle, segmenter_bundle, scenes, tmp_path):
    with serving(detector_bundle) as server:
        page.goto(f"http://127.0.0.1:{server.port}")
        page.set_input_files("#files", scenes / "images/0.jpg")
        box, photo = page.locator(".box", has_text="red").bounding_box(), page.locator(".scene img").bounding_box()
        x0, y0, x1, y1 = scene(0)[1][0]
        shown = [box["x"] - photo["x"], box["y"] - photo["y"], box["width"], box["height"]]
        assert shown == pytest.approx([x0, y0, x1 - x0, y1 - y0], abs=5)

        video = write_frames(tmp_path / "a.mp4", [np.full_like(scene(0)[0], 128), scene(0)[0]])
        page.set_input_files("#files", video)
        page.wait_for_selector("figure")
        assert page.locator("figcaption").all_inner_texts()[0] == "Frame 0: nothing"
        assert "1 red" in page.locator("figcaption").all_inner_texts()[1]
        drawn = Image.open(
            io.BytesIO(base64.b64decode(page.locator("figure img").last.get_attribute("src").split(",")[1]))
        )
        assert drawn.getpixel((x0 + 10, y0 - 1)) != pytest.approx((128, 128, 128), abs=40)  # the box's caption
    with serving(segmenter_bundle) as server:
        page.goto(f"http://127.0.0.1:{server.port}")
        page.set_input_files("#files", scenes / "images/0.jpg")
        page.wait_for_selector(".mask")
        assert page.evaluate(
            "Promise.all([...document.images].map((each) => each.decode().then(() => each.width)))"
        ) == [200, 200]
        assert page.locator(".mask").bounding_box() == page.locator(".scene img").first.bounding_box()


def test_the_page_offers_each_model_and_says_which_version_answered(page, float_bundle, int8_bundle, photos):
    with serving(f"first={float_bundle}", "-b", f"second={int8_bundle}") as server:
        page.goto(f"http://127.0.0.1:{server.port}")
        page.select_option("#model", "second")
        page.set_input_files("#files", photos / "00.jpg")
        page.get_by_text(f"Answered by second, version {Bundle.open(int8_bundle).version}").wait_for()

"""In headless Chromium."""

import shutil

import pytest

import deploykit
from tests.server import serving
from tests.support import need, tiny_model, unavailable

DROP = """bytes => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], "<i>dropped</i>.jpg"));
    document.getElementById("drop").dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
}"""


@pytest.fixture
def page():
    need("playwright", "dev")
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        unavailable("needs Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium).new_page()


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

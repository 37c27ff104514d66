"""From an undecided export, through the labels, to a report that can be signed."""

import csv
import hashlib
import json
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from PIL import Image

import deploykit
from deploykit import Predictor, UsageError
from deploykit.common.bundle import writer
from deploykit.common.bundle.reader import Bundle
from deploykit.common.core.classes import Classes
from deploykit.common.core.outputs import Meaning
from deploykit.common.tasks.registry import make_task
from deploykit.runtime.checks.answers_file import Spelling
from tests.server import SERVE, Server
from tests.support import PREPROCESSING, leaves, tiny_model

NAMES = [f'=<i>{number}</i>, "x"' for number in range(10)]
SETTINGS = {"resize": 32, "quant": "ptq", "device": "cpu", "max_batch": 8}
QUICK = {"calibration.images": 16, "gate.repair_inputs": 8, "gate.repair": False}
KEEP = 0.96


@torch.no_grad()
def logits(model, images):
    return model(torch.tensor(PREPROCESSING.normalise(images))).numpy()


def write_pool(folder, images):
    folder.mkdir()
    for number, pixels in enumerate(images):
        Image.fromarray(pixels).save(folder / f"=<i>{number};é.png")
    return folder


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    root, images = tmp_path_factory.mktemp("review"), leaves(640)
    val = (images[600:], logits(tiny_model(), images[600:]).argmax(1))
    pool = write_pool(root / "pool", images[:600])
    deploykit.export(
        tiny_model(), **SETTINGS, labels=NAMES, data=pool, val=val, keep=KEEP, set=QUICK, out=root / "bundle"
    )
    return root


@pytest.fixture
def here(exported, cli):
    shutil.copytree(exported / "bundle", "bundle")
    Path("pool").symlink_to(exported / "pool")
    return cli


def rows(path="a.csv"):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def answers_of(precision, names):
    with Predictor("bundle", precision=precision, device="cpu") as predictor:
        return [predictor.predict(Path("pool", name.removeprefix("'"))).predictions[0].index for name in names]


def fill_in(precision, **dialect):
    """Labels each input as one of the two models answers it."""
    entries = rows()
    for entry, index in zip(entries, answers_of(precision, [entry["input"] for entry in entries]), strict=True):
        entry |= {"label": NAMES[index], "note": "two\nlines"}
    with Path("a.csv").open("w", newline="", encoding="utf-8-sig") as file:
        sheet = csv.DictWriter(file, ["note", "label", "input", "first", "second"], **dialect)
        sheet.writeheader()
        sheet.writerows(reversed(entries))


def test_the_export_joins_its_unlabelled_data_and_says_what_to_label(exported):
    accuracy = Bundle.open(exported / "bundle").manifest.accuracy
    assert (accuracy.verdict, accuracy.count, accuracy.levels["top-1"]) == ("warn", 40, (40, 40, 40))
    assert accuracy.differences.inputs == 40 + 600 - 16 - (8 + 8)  # without calibration's, and repair's with a batch
    assert re.search(r"label .*\d+.* `deploykit review \w+ --answers answers.csv`", accuracy.doubt)


def test_the_file_lists_what_differs_in_a_hidden_order_and_holds_no_formula(here):
    run = here("review", "pool", "--answers", "a.csv", "--no-page")
    assert (run.status, list(rows()[0])) == (0, ["input", "first", "second", "label"])
    assert not any(cell.startswith("=") for row in rows() for cell in row.values())
    floats_places = set()
    names = [row["input"] for row in rows()]
    for row, ours, theirs in zip(rows(), answers_of("int8", names), answers_of("float32", names), strict=True):
        offered = [int(re.search(r"<i>(\d)", row[column])[1]) for column in ("first", "second")]
        assert sorted(offered) == sorted([ours, theirs])
        floats_places.add(offered.index(theirs))
    assert floats_places == {0, 1}


def test_a_spreadsheets_labels_decide_and_save_renews_the_report(here):
    here("review", "pool", "--answers", "a.csv", "--no-page")
    assert here("verify", "pool", "--answers", "a.csv", "--strict").status == 3
    fill_in("int8", delimiter=";", quoting=csv.QUOTE_ALL)
    assert ": passed" in here("review", "pool", "--answers", "a.csv").out
    assert "two\nlines" in Path("a.csv").read_text()

    before = Bundle.open("bundle").version
    assert here("verify", "pool", "--answers", "a.csv", "--strict", "--save").status == 0
    saved, report = Bundle.open("bundle"), Path("bundle/report.html").read_text()
    assert before != saved.version == hashlib.sha256(Path("bundle/manifest.json").read_bytes()).hexdigest()[:12]
    for text in (
        "Passed.",
        "at least 96%",
        saved.version,
        saved.manifest.model.weights_sha256,
        "int8 on a CPU",
        "Sensitivity",
        "Measured earlier",
    ):
        assert text in report
    assert "<i>" not in report
    assert "<img" not in report
    assert (deploykit.verify("bundle").outcome, saved.manifest.accuracy.levels["top-1"].inputs) == ("passed", 40)

    deploykit.verify("bundle", "pool", answers="a.csv", save=True, pictures=True)
    assert Path("bundle/report.html").read_text().count("<img") >= min(48, Path("a.csv").read_text().count(".png"))


def test_labels_that_side_with_float_fail_the_engine(here):
    here("review", "pool", "--answers", "a.csv", "--no-page")
    fill_in("float32")
    assert here("verify", "pool", "--answers", "a.csv", "--keep", 0.999, "--save").status == 3
    assert "<b>Failed.</b>" in Path("bundle/report.html").read_text()
    assert "<th>Answers in</th><td>float32" in Path("bundle/report.html").read_text()
    assert Bundle.open("bundle").manifest.gate.kept == 0.999
    assert [Predictor("bundle", precision=each).precision for each in ("auto", "int8")] == ["float32", "int8"]
    assert here("pack", "-o", "packed").status == 3
    assert here("verify", "pool", "--keep", 0.5, "--save").status == 0
    assert Predictor("bundle").precision == "int8"
    assert "<th>Answers in</th><td>int8" in Path("bundle/report.html").read_text()


def test_a_save_that_is_cut_short_leaves_a_whole_bundle(here, monkeypatch):
    write, old = writer.write_atomically, Bundle.open("bundle").version
    monkeypatch.setattr(writer, "write_atomically", lambda path, data: write(path, data) or sys.exit(137))
    assert here("verify", "pool", "--save").status == 137
    Bundle.open("bundle").check_hashes()
    assert old in Path("bundle/report.html").read_text()


def test_inputs_that_were_fitted_on_and_copies_pass_nothing(int8_bundle, photos, tmp_path):
    for copy in range(40):
        shutil.copy(photos / f"{copy % 30:02}.jpg", tmp_path / f"renamed {copy}.jpg")
    fitted = deploykit.verify(int8_bundle, tmp_path, keep=0.1).accuracy
    assert fitted.overlap >= 26
    assert deploykit.verify(int8_bundle, leaves(40), keep=0.1).outcome == "passed"
    assert deploykit.verify(int8_bundle, leaves(1).repeat(40, axis=0), keep=0.1).outcome == "undecided"
    every = fitted.model_copy(update={"overlap": 40})
    assert (every.verdict, "fitted on all" in every.doubt) == ("warn", True)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda text: text.replace(",\n", ",zebra\n", 1), "a.csv, row 2: the model has no class 'zebra'"),
        (lambda text: text.replace(",\n", ",first\n").replace(".png", ".jpg"), "are for other data"),
        (lambda text: text.replace(",\n", ",first\n") + text.split("\n")[1] + "second", "has another label"),
        (lambda text: text + '"open', "check its quotes"),
        (lambda text: "my,own\nnotes,here\n", "lacks the columns"),
    ],
)
def test_a_file_that_cannot_be_used_is_named_and_left_alone(here, change, said):
    here("review", "pool", "--answers", "a.csv", "--no-page")
    Path("a.csv").write_text(text := change(Path("a.csv").read_text()))
    run = here("review", "pool", "--answers", "a.csv", "--no-page")
    assert (run.status, Path("a.csv").read_text()) == (2, text)
    assert said in run.err


@pytest.mark.parametrize("task", ["classification", "multilabel"])
def test_every_class_is_read_back_as_itself(task):
    names = ("3", "crane", "crane", "skip", "a, b", "-1", "x [0]", "line\nbreak", "none", "(none)", " a", "(skip)")
    spelling = Spelling(make_task(Classes(labels=names), Meaning(task, len(names))))
    for classes in (frozenset(), *(frozenset([index]) for index in range(len(names)))):
        assert spelling.truth("", "", spelling.write(classes), "").present == classes


def test_with_two_classes_another_class_is_a_skip():
    spelling = Spelling(make_task(Classes(labels=("no", "yes")), Meaning("binary", 1, "sigmoid")))
    assert spelling.truth("no", "yes", "other", "") == spelling.truth("no", "yes", "skip", "")


def test_labels_do_not_overturn_a_required_agreement(here):
    here("review", "pool", "--answers", "a.csv", "--no-page")
    fill_in("int8")
    manifest = json.loads(Path("bundle/manifest.json").read_text())
    manifest["gate"]["agreement"] = 0.9999
    Path("bundle/manifest.json").write_text(json.dumps(manifest))
    assert deploykit.verify("bundle", "pool", answers="a.csv").outcome == "failed"


def test_other_tasks_and_options_without_data_are_refused(detector_bundle, int8_bundle, scenes, cli):
    run = cli("review", scenes, "--answers", "a.csv", "-b", detector_bundle)
    assert (run.status, Path("a.csv").exists()) == (2, False)
    assert "this one's task is detection" in run.err
    with pytest.raises(UsageError, match="give it data"):
        deploykit.verify(int8_bundle, save=True)


@contextmanager
def reviewing(*flags):
    command = [sys.executable, "-c", SERVE, "review", "pool", "--answers", "a.csv", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = next(found[1] for line in process.stderr if (found := re.search(r"127\.0\.0\.1:(\d+)", line)))
            yield Server(process, int(port), None)
        finally:
            process.kill()


def press(page, key):
    with page.expect_response("**/answer"):
        page.keyboard.press(key)
    page.wait_for_function("!isSending")


def test_the_page_works_by_keyboard_survives_a_kill_and_stops_when_it_is_decided(here, page):
    with reviewing() as server:
        page.goto(f"http://127.0.0.1:{server.port}")
        page.wait_for_selector("main")
        assert page.evaluate("document.querySelector('img').naturalWidth") == 32
        assert ("<i>" in page.inner_text("#name"), "<i>" in page.inner_text("#first")) == (True, True)
        assert page.locator("i").count() == 0
        for key in ("2", "Backspace", "3", "s"):
            press(page, key)
    assert [row["label"] for row in rows()[:3]] == ["(other)", "(skip)", ""]

    names = [row["input"] for row in rows()]
    right = dict(zip(names, answers_of("int8", names), strict=True))
    with reviewing() as server:
        page.goto(f"http://127.0.0.1:{server.port}")
        page.wait_for_selector("main")
        assert page.inner_text("#name") == names[2]
        while page.is_visible("main"):
            press(page, "1" if f"<i>{right[page.inner_text('#name')]}<" in page.inner_text("#first") else "2")
        assert "passed" in page.inner_text("h1")
        out = server.process.communicate()[0]
    assert (server.process.returncode, ": passed" in out, out.endswith("False\n")) == (0, True, True)  # no torch
    assert not rows()[-1]["label"]


def test_another_site_can_neither_answer_nor_read(here):
    with reviewing() as server:
        body = json.dumps({"name": rows()[0]["input"], "label": "first"})
        as_json = {"Content-Type": "application/json"}
        assert server.request("/answer", body, as_json | {"Origin": "http://site.example"}).status == 403
        assert server.request("/next", None, {"Host": f"site.example:{server.port}"}).status == 403
        assert server.request("/image?name=../bundle/manifest.json").status == 422
        assert not rows()[0]["label"]
        assert server.request("/answer", body, as_json).status == 200
        assert rows()[0]["label"] == "first"


def test_tags_can_be_typed(cli, page):
    images = leaves(300)
    deploykit.export(tiny_model(classes=3), **SETTINGS, task="multilabel", labels=list("xyz"), set=QUICK, keep=0.5)
    write_pool(Path("pool"), images)
    with reviewing("--keep", "0.99") as server:
        page.goto(f"http://127.0.0.1:{server.port}")
        page.wait_for_selector("main")
        page.keyboard.type("3x, w")
        press(page, "Enter")
        assert "no class 'w'" in page.inner_text("#error")
        page.keyboard.press("Backspace")
        page.keyboard.type("z")
        press(page, "Enter")
    assert rows()[0]["label"] == "x, z"
    assert deploykit.verify("bundle", "pool", answers="a.csv").accuracy.differences.labelled == 1

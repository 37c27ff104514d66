import csv
import json
import shutil

import pytest

from deploykit import Predictor
from tests.support import LABELS, photo, write_video


def test_jsonl_has_one_line_for_each_input_and_a_failure_exits_1(cli, int8_bundle, photos, tmp_path):
    write_video(tmp_path / "a.mp4")
    (tmp_path / "bad.jpg").write_text("not a photo")
    arguments = ["-b", int8_bundle, "--format", "jsonl", "--topk", 2, "--device", "cpu"]
    run = cli("predict", photos / "00.jpg", "bad.jpg", "a.mp4", *arguments)
    first, bad, video = map(json.loads, run.out.splitlines())
    assert run.status == 1
    assert list(first) == ["input", "predictions"]
    assert [list(entry) for entry in first["predictions"]] == [["index", "label", "score"]] * 2
    assert list(bad) == ["input", "error"]
    assert (video["input"], len(video["frames"])) == ("a.mp4", 8)
    assert "TinyResNet in int8 on openvino" in run.err
    assert "object classes" in run.err


def test_a_folder_is_walked_in_order_past_other_files(cli, float_bundle, photos, tmp_path):
    (tmp_path / "in/sub").mkdir(parents=True)
    for name in ("b.JPG", "sub/a.jpg", "no-extension", ".hidden.jpg"):
        shutil.copy(photos / "00.jpg", tmp_path / "in" / name)
    (tmp_path / "in/notes.txt").write_text("words")
    (tmp_path / "in/sub/loop").symlink_to(tmp_path / "in")
    run = cli("predict", "in", "-b", float_bundle, "--format", "csv", "--topk", 1)
    assert [row["input"] for row in csv.DictReader(run.out.splitlines())] == [
        "in/b.JPG",
        "in/no-extension",
        "in/sub/a.jpg",
    ]
    assert (run.status, "Skipped 2" in run.err) == (0, True)


def test_an_empty_folder_is_an_error(cli, float_bundle, tmp_path):
    (tmp_path / "empty").mkdir()
    run = cli("predict", "empty", "-b", float_bundle)
    assert (run.status, "no photos or videos in empty" in run.err) == (1, True)


def test_file_names_stay_text(cli, float_bundle, photos, tmp_path):
    shutil.copy(photos / "00.jpg", tmp_path / "=1\x1b[2J.jpg")
    assert cli("predict", "=1\x1b[2J.jpg", "-b", float_bundle).out.startswith("=1\\x1b[2J.jpg\n")
    assert "\n'=1\\x1b[2J.jpg,1," in cli("predict", "=1\x1b[2J.jpg", "-b", float_bundle, "--format", "csv").out


@pytest.mark.usefixtures("own_bundle")
def test_the_bundle_is_the_flag_then_the_variable_then_the_local_one(cli, int8_bundle, photos, monkeypatch):
    assert "from bundle\n" in cli("predict", photos / "00.jpg").err
    monkeypatch.setenv("DEPLOYKIT_BUNDLE", "gone")
    missing = cli("predict", photos / "00.jpg")
    assert (missing.status, missing.err.startswith("error: There is no bundle at gone")) == (1, True)
    assert f"from {int8_bundle}\n" in cli("predict", photos / "00.jpg", "-b", int8_bundle).err


def test_with_no_bundle_the_default_model_is_built_once_in_int8(cli):
    first, second = (cli("predict", photo("china.jpg").filename, "--device", "cpu") for _ in range(2))
    assert (first.status, "built once" in first.err, "built once" in second.err) == (0, True, False)
    assert "resnet50.a1_in1k in int8" in second.err
    assert any(label in second.out.splitlines()[1] for label in ("palace", "lakeside", "stupa", "monastery"))


def test_eval_counts_a_failed_file_as_wrong(cli, float_bundle, photos, tmp_path):
    with Predictor(float_bundle) as predictor:
        for number, place in enumerate([0, 0, 3, 8]):  # where the label stands in the model's ranking
            label = predictor.predict(photos / f"0{number}.jpg", topk=10).predictions[place].label
            (tmp_path / "val" / label).mkdir(parents=True, exist_ok=True)
            shutil.copy(photos / f"0{number}.jpg", tmp_path / "val" / label)
    (tmp_path / "val" / label / "bad.jpg").touch()
    run = cli("eval", "val", "-b", float_bundle, "--json")
    metrics = {"top1": 0.4, "top5": 0.6, "balanced": pytest.approx(4 / 9)}
    assert run.status == 1
    assert json.loads(run.out) == {"count": 5, "failed": 1, "task": "classification", **metrics, "metrics": metrics}
    text = cli("eval", "val", "-b", float_bundle, "--by-class", "--confusions", 1).out
    assert text.splitlines()[2].split() == ["top-1", "top-5", "inputs", "class"]
    assert "taken for" in text.splitlines()[-1]
    unlabelled = cli("eval", photos, "-b", float_bundle)
    assert (unlabelled.status, "has no labels" in unlabelled.err) == (2, True)


def test_inspect_describes_a_bundle_and_checks_every_hash(cli, int8_bundle, own_bundle):
    assert "cpu.onnx, int8" in cli("inspect", int8_bundle).out
    assert json.loads(cli("inspect", "--json").out)["classes"]["labels"] == LABELS
    (own_bundle / "torchscript.pt").write_bytes((own_bundle / "torchscript.pt").read_bytes()[::-1])
    run = cli("inspect")
    assert (run.status, "torchscript.pt does not match its hash" in run.err) == (1, True)


def test_window_gives_a_timeline_and_a_bad_video_costs_only_itself(cli, float_bundle, photos, tmp_path):
    (tmp_path / "cut.mp4").write_bytes(write_video(tmp_path / "a.mp4").read_bytes()[:3000])
    arguments = ("predict", "cut.mp4", "a.mp4", photos / "00.jpg", "-b", float_bundle, "--window", 1, "--topk", 1)
    run = cli(*arguments, "--format", "jsonl")
    cut, *windows, still = map(json.loads, run.out.splitlines())
    assert (run.status, "truncated" in cut["error"], "start" in still) == (1, True, False)
    assert [(line["start"], line["end"], line["frames"][0]) for line in windows] == [
        (0, 1, 1),
        (1, 2, 26),
        (2, 2.4, 50),
    ]
    rows = csv.DictReader(cli(*arguments, "--format", "csv").out.splitlines())
    assert [row["end"] for row in rows] == ["", "1.0", "2.0", "2.4", ""]
    assert cli("predict", "a.mp4", "-b", float_bundle, "--window", 0).status == 2


@pytest.mark.parametrize(
    "name", ["at 9.41\u202fAM.jpg", "a\u3000b.jpg", "a\xa0b.jpg", "a\u200cb.jpg", "👩\u200d🔬.jpg"]
)
def test_a_name_with_an_unusual_space_or_joiner_still_names_its_file(cli, float_bundle, photos, name):
    shutil.copy(photos / "00.jpg", name)
    (row,) = csv.DictReader(cli("predict", name, "-b", float_bundle, "--format", "csv", "--topk", 1).out.splitlines())
    assert row["input"] == name
    assert cli("predict", name, "-b", float_bundle).out.startswith(name)


def test_an_option_that_is_given_twice_is_not_dropped_in_silence(cli, float_bundle, photos):
    run = cli("predict", photos / "00.jpg", "-b", "other", "-b", float_bundle)
    assert run.status == 0
    assert "--bundle was given 2 times, and only the last one counts" in run.err


@pytest.mark.parametrize("output", ["/dev/null", "/dev/stdout", "."])
def test_an_output_that_is_no_regular_file_is_refused_with_advice(cli, float_bundle, photos, output):
    run = cli("predict", photos / "00.jpg", "-b", float_bundle, "--output", output)
    assert run.status == 2
    assert "--output needs a regular file" in run.err
    assert "redirect the output of --format jsonl" in run.err


@pytest.mark.parametrize(("output", "warns"), [("results.csv", True), ("results.CSV", True), ("results.jsonl", False)])
def test_an_output_named_csv_gets_json_lines_and_a_warning(cli, float_bundle, photos, tmp_path, output, warns):
    run = cli("predict", photos / "00.jpg", "-b", float_bundle, "--output", output)
    assert run.status == 0
    assert "predictions" in json.loads((tmp_path / output).read_text())
    assert ("--format csv > FILE" in run.err) == warns


def test_a_bundle_among_the_inputs_is_pointed_to_its_flag(cli, float_bundle, int8_bundle, photos):
    run = cli("predict", float_bundle, photos / "00.jpg", "-b", int8_bundle)
    assert run.status == 1
    assert f"give -b {float_bundle}" in run.err


def test_serve_takes_its_bundle_without_a_flag(cli):
    run = cli("serve", "elsewhere", "--port", 0)
    assert run.status == 1
    assert "elsewhere" in run.err

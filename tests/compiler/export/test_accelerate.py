"""`export --accelerate` on a task with much slack: telling three tints apart. Only the clock is stood in for."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import deploykit
from deploykit import Predictor, UsageError
from deploykit.common.bundle.reader import Bundle
from deploykit.common.core.limits import Limits
from deploykit.common.host.machine import has_bfloat16
from deploykit.compiler.accelerate import trials
from deploykit.compiler.accelerate.heads import Novelty
from deploykit.compiler.export import acceleration, precisions
from deploykit.runtime.inference.cascade import Cascade
from deploykit.runtime.media import cpu
from deploykit.runtime.media.video import Video
from tests import shapes
from tests.server import serving
from tests.support import leaves, need, write_video
from tests.tints import FLAGS, stand_in_for_the_clock, tint_model, write_tints


@pytest.fixture(scope="module")
def model():
    return tint_model()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_tints(tmp_path_factory.mktemp("tints"))


@pytest.fixture(scope="module")
def accelerated(model, data, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        stand_in_for_the_clock(patch)
        return deploykit.export(model, **FLAGS, **data, out=tmp_path_factory.mktemp("accelerated") / "bundle")


@pytest.fixture(scope="module")
def cascade(accelerated, data, tmp_path_factory):
    """The same bundle, with a threshold at which half of the inputs are handed on."""
    opened = Cascade.open(Bundle.open(accelerated))
    fast = replace(opened, variants=opened.variants[:1])
    scores = [each.answer.max() for each in fast.answer(sorted(data["val"].glob("*/*")))]
    folder = shutil.copytree(accelerated, tmp_path_factory.mktemp("cascade") / "bundle")
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["variants"][0]["least_confidence"] = float(np.median(scores))
    manifest["variants"][0]["max_novelty"] = None
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


def test_the_bundle_gets_a_smaller_and_shorter_variant_that_keeps_accuracy(cli, accelerated, data):
    manifest = Bundle.open(accelerated).manifest
    fast, full = manifest.variants
    assert (fast.name, full.name) == ("fast", "full")
    assert fast.input.height < 32
    assert "a new head after" in fast.description
    assert {graph.precision for graph in manifest.graphs.values() if graph.variant == "fast"} == {"int8"}
    assert manifest.files["cpu.fast.onnx"].size < 0.7 * manifest.files["cpu.onnx"].size
    assert manifest.accuracy.gate.value >= 0.99
    assert (manifest.acceleration.searched, manifest.accuracy.count, manifest.accuracy.overlap) == (90, 90, 0)
    assert 'aria-label="Speed against accuracy"' in (accelerated / "report.html").read_text()
    assert cli("verify", data["val"], "-b", accelerated).status == 0
    assert "times as fast as the full model" in cli("inspect", accelerated).out


def test_every_way_to_predict_says_which_variant_answered(cli, cascade, data):
    need("tritonclient", "dev")
    import tritonclient.http as triton

    files = sorted(data["val"].glob("*/*"))[::8]
    with Predictor(cascade) as predictor:
        expected = [result.variant for result in predictor.predict_many(files)]
        assert [predictor.predict(file).variant for file in files] == expected  # whatever its neighbours are
    assert set(expected) == {"fast", "full"}

    table = csv.DictReader(cli("predict", *files, "-b", cascade, "--format", "csv", "--topk", 1).out.splitlines())
    assert [row["variant"] for row in table] == expected
    assert cli("predict", *files, "-b", cascade, "--output", "all.jsonl").status == 0
    assert [json.loads(line)["variant"] for line in Path("all.jsonl").read_text().splitlines()] == expected
    with serving(cascade) as server:
        assert [server.request("/predict", file.read_bytes()).json["variant"] for file in files] == expected
        rows = np.array([file.read_bytes() for file in files], object)
        request = triton.InferInput("encoded", [len(rows)], "BYTES").set_data_from_numpy(rows)
        response = triton.InferenceServerClient(f"127.0.0.1:{server.port}").infer("model", [request]).get_response()
        assert response["parameters"]["variants"].split(",") == expected


def test_eval_and_verify_count_what_was_handed_on(cli, cascade, data):
    assert json.loads(cli("eval", data["val"], "-b", cascade, "--json").out)["variants"] == {"fast": 90, "full": 90}
    assert "a cascade that handed 90 on" in cli("verify", data["val"], "-b", cascade).out


@pytest.mark.parametrize("options", [{"runtime": "onnxruntime"}, {"frontend": "dali"}])
def test_the_cascade_runs_on_the_other_runtime_and_front_end(cascade, data, options):
    need("nvidia.dali", "dali")
    files = sorted(data["val"].glob("*/*"))
    with Predictor(cascade, **options) as predictor:
        results = list(predictor.predict_many(files))
    assert {result.variant for result in results} == {"fast", "full"}
    assert [result.predictions[0].label for result in results] == [file.parent.name for file in files]


def test_what_takes_no_int8_graph_gets_the_full_model_with_a_notice(cli, accelerated, data):
    need("nvidia.dali", "dali")
    run = cli("predict", next(data["val"].glob("*/*")), "-b", accelerated, "--runtime", "torch")
    assert "The variant fast has no float32 graph for torch" in run.err
    assert "by the full variant" in run.out
    assert "Triton gets the full variant alone" in cli("triton", "-b", accelerated, "--target", "cpu").err


def test_a_photo_is_read_once_and_a_large_one_or_a_video_is_decoded_once(accelerated, tmp_path, monkeypatch):
    opened = Cascade.open(Bundle.open(accelerated), "auto", "cpu", "cpu", "auto", Limits())
    never_sure = replace(opened, variants=(replace(opened.variants[0], min_confidence=2), opened.variants[1]))
    small, large, video = tmp_path / "small.jpg", tmp_path / "large.jpg", write_video(tmp_path / "clip.mp4")
    Image.fromarray(leaves(1)[0]).resize((90, 70)).save(small)
    Image.fromarray(leaves(1)[0]).resize((1200, 900)).save(large)
    alone = replace(opened, variants=opened.variants[1:]).answer([small, large, video])

    decoded, decode, sample = [], cpu.decode_image, Video.sample

    def decode_and_remove(data, *others):
        decoded.append(Path(others[-1].name))
        decoded[-1].unlink(missing_ok=True)  # so that a second read would fail
        return decode(data, *others)

    monkeypatch.setattr(cpu, "decode_image", decode_and_remove)
    monkeypatch.setattr(Video, "sample", lambda own, choose: decoded.append(own.source) or sample(own, choose))
    for ours, expected in zip(never_sure.answer([small, large, video]), alone, strict=True):
        np.testing.assert_allclose(ours.answer, expected.answer, atol=1e-6)
    assert (decoded.count(large), decoded.count(video)) == (1, 1)
    assert decoded.count(small) == 2  # the fast variant decodes it at a reduced size


def test_an_input_unlike_the_data_goes_to_the_full_model_however_sure_the_fast_one_is(accelerated):
    noise = np.random.default_rng(1).integers(0, 256, (48, 48, 3), np.uint8)
    strange = [noise, 0 * noise, np.full_like(noise, (255, 0, 0))]
    opened = Cascade.open(Bundle.open(accelerated))
    sure = replace(opened.variants[0], min_confidence=0)
    guarded, unguarded = (
        replace(opened, variants=(fast, opened.variants[1])) for fast in (sure, replace(sure, max_novelty=np.inf))
    )
    assert [each.variant for each in guarded.answer(strange)] == ["full"] * 3
    assert [each.variant for each in unguarded.answer(strange)] == ["fast"] * 3


def test_a_variant_that_the_gate_rejects_leaves_the_full_model_alone(model, data, tmp_path, monkeypatch, caplog):
    """The planted fault is a head that did well in the search, and is ruined in the bundle."""
    build, judge = acceleration.with_cheap_variant, acceleration.on_the_engine

    def ruined(plain, candidate, in_int8):
        head = candidate.network.added["refitted_head"]
        head.weight.data, head.bias.data = head.weight.data.roll(1, 0), head.bias.data.roll(1, 0)
        return build(plain, candidate, in_int8)

    def flattered(candidate, cascade, *judged):
        trial, novelty = judge(candidate, cascade, *judged)
        trial.decisions = judge(candidate, replace(cascade, variants=cascade.variants[1:]), *judged)[0].decisions
        return trial, novelty

    stand_in_for_the_clock(monkeypatch)
    monkeypatch.setattr(acceleration, "with_cheap_variant", ruined)
    monkeypatch.setattr(acceleration, "on_the_engine", flattered)
    monkeypatch.setattr(acceleration, "_MOST_FINALISTS", 1)
    caplog.set_level("INFO", "deploykit")
    bundle = deploykit.export(model, **FLAGS, **data, out=tmp_path / "b")
    manifest = Bundle.open(bundle).manifest
    assert caplog.text.count("That is not enough") >= 3
    assert "even its safest cascade only keeps" in manifest.acceleration.reason_for_none
    assert [variant.name for variant in manifest.variants] == ["full"]
    assert (manifest.accuracy.count, manifest.accuracy.overlap) == (180, 0)
    assert {file.name for file in bundle.iterdir()} == {"manifest.json", "report.html", *manifest.files}


def test_a_student_without_weights_is_refused_at_once(model):
    with pytest.raises(UsageError, match="cifar_resnet20 has no pretrained weights"):
        deploykit.export(model, **FLAGS, student="cifar_resnet20")


def test_a_student_answers_first_and_its_source_and_licence_are_recorded(cli, model, data, monkeypatch):
    stand_in_for_the_clock(monkeypatch)
    name = "tests.tints:student"
    flags = FLAGS | {"accelerate": None, "student": name}
    fast = Bundle.open(deploykit.export(model, **flags, **data, out="bundle")).manifest.variants[0]
    assert (fast.origin.name, fast.origin.licence, fast.preprocessing.mean) == (name, "mit", (0, 0, 0))
    assert "licence: mit" in cli("inspect").out
    assert cli("pack", "-o", "packed").status == 0
    evaluation = deploykit.evaluate("packed", data["val"])
    assert (evaluation.metrics["top1"], evaluation.variants["fast"] > 150) == (1, True)


@pytest.mark.parametrize(
    ("flags", "said"), [({"student": "resnet18.a1_in1k"}, "is not for boxes"), ({"tile": True}, "would shrink")]
)
def test_what_cannot_help_a_detector_is_refused_at_once(flags, said):
    with pytest.raises(UsageError, match=said):
        deploykit.export(shapes.ColourDetector(), **shapes.INPUT, labels=shapes.NAMES, accelerate=True, **flags)


@pytest.mark.parametrize("kind", ["detector", "segmenter"])
def test_a_detector_or_a_segmenter_gets_a_smaller_input(kind, scenes, tmp_path, monkeypatch):
    stand_in_for_the_clock(monkeypatch)
    module, labels, val = {
        "detector": (shapes.ColourDetector(), shapes.NAMES, scenes / "coco.json"),
        "segmenter": (shapes.colour_segmenter(), shapes.MASK_NAMES, scenes),
    }[kind]
    photos = shapes.write_scenes(tmp_path / "more", 8, first=100) / "images"
    settings = {"labels": labels, "data": photos, "val": val, "keep": 0.8, "accelerate": True}
    with Predictor(deploykit.export(module, **shapes.INPUT, **settings, out=tmp_path / "b")) as predictor:
        pixels, boxes, mask = shapes.scene(50)
        result = predictor.predict(pixels)
    assert Bundle.open(tmp_path / "b").manifest.variants[0].input.height < shapes.SIZE[0]
    assert result.variant == "fast"
    if kind == "detector":
        np.testing.assert_allclose(sorted(each.box for each in result.predictions), boxes, atol=8)
    else:
        assert (result.mask == mask).mean() > 0.9


@pytest.mark.skipif(not has_bfloat16(), reason="needs a CPU with bfloat16")
def test_where_bfloat16_answers_the_fast_variant_is_a_float_graph(model, data, tmp_path, monkeypatch):
    stand_in_for_the_clock(monkeypatch)
    monkeypatch.setattr(precisions, "_TRIFLING_SECONDS", 0)
    monkeypatch.setattr(precisions, "_WORTH_GATING", 0)
    monkeypatch.setattr(
        precisions, "fastest_first", lambda engines, _: sorted(engines, key=lambda each: each.precision)
    )
    bundle = deploykit.export(model, **FLAGS, **data, out=tmp_path / "b")
    photo = next(data["val"].glob("*/*"))
    for precision, variant in (("auto", "fast"), ("float32", "full")):
        with Predictor(bundle, precision=precision) as predictor:
            assert predictor.predict(photo).variant == variant
    assert [file.name for file in bundle.glob("*.fast.onnx")] == ["float.fast.onnx"]


def test_where_nothing_learns_the_gate_keeps_all_of_val_and_few_of_its_inputs_are_novel(model, data, monkeypatch, cli):
    stand_in_for_the_clock(monkeypatch)
    monkeypatch.setattr(acceleration, "_INPUTS_FOR_EACH_OUTPUT", 1000)
    fitted_to = []
    monkeypatch.setattr(trials, "Novelty", lambda *given: fitted_to.append(len(given[0])) or Novelty(*given))
    manifest = Bundle.open(deploykit.export(model, **FLAGS, **data, keep=0.9, out="b")).manifest
    assert (manifest.acceleration.searched, manifest.accuracy.count, fitted_to[-1]) == (150, 180, 75)
    assert manifest.acceleration.handed_on < 0.5


def test_a_cascade_that_is_no_faster_when_timed_is_not_shipped(model, data, tmp_path, monkeypatch):
    stand_in_for_the_clock(monkeypatch, speedup=1.01)
    monkeypatch.setattr(acceleration, "_MOST_FINALISTS", 1)
    manifest = Bundle.open(deploykit.export(model, **FLAGS, data=data["data"], keep=0.9, out=tmp_path / "b")).manifest
    assert "ran 1.01 times as fast" in manifest.acceleration.reason_for_none
    assert manifest.accuracy.count == 75  # without --val, half is held out


@pytest.mark.parametrize(
    ("has_data", "said"), [(False, "no inputs to search on"), (True, "inputs are too few to judge")]
)
def test_too_little_data_or_none_is_said(model, photos, tmp_path, caplog, has_data, said):
    bundle = deploykit.export(model, **FLAGS, data=photos if has_data else None, out=tmp_path / "b")
    assert said in caplog.text
    assert said in (bundle / "report.html").read_text()
    assert Bundle.open(bundle).manifest.quantization.method == "ptq"


def test_a_float_export_cannot_be_accelerated(model, tmp_path):
    with pytest.raises(UsageError, match='`accelerate=True` has no use with `quant="fp16"`'):
        deploykit.export(model, **FLAGS, quant="fp16", out=tmp_path / "b")


@pytest.mark.parametrize("runtime", ["openvino", "tensorrt-rtx"])
def test_compile_builds_every_variant(cli, accelerated, runtime, tmp_path, monkeypatch):
    need("tensorrt_rtx", "tensorrt-rtx")
    monkeypatch.setenv("DEPLOYKIT_CACHE", str(tmp_path / "cache"))
    assert cli("compile", "-b", accelerated, "--runtime", runtime).status == 0
    for_each_variant = 2 if runtime == "openvino" else 1  # OpenVINO has one for a lone input, and one for batches
    assert len(list((tmp_path / "cache/engines").glob("*.engine"))) == 2 * for_each_variant


def test_a_cascade_is_reviewed_and_watched_as_a_whole_and_never_on_the_inputs_of_its_search(cli, cascade, data):
    shutil.copytree(cascade, "bundle")
    searched = deploykit.verify("bundle", data["data"], keep=0.5)
    assert (searched.accuracy.overlap, searched.outcome) == (150, "undecided")

    np.savez("pool.npz", images=leaves(100, start=5000))
    assert cli("review", "pool.npz", "--answers", "a.csv", "--no-page").status == 0
    accuracy = deploykit.verify("bundle", "pool.npz", answers="a.csv", save=True).accuracy
    assert len(Path("a.csv").read_text().splitlines()) - 1 == round(100 * (1 - accuracy.top1_agreement)) > 0
    with serving(Path("bundle").resolve()) as server:
        variants = [server.request("/predict", file.read_bytes()).json["variant"] for file in data["val"].glob("red/*")]
        labels = f'{{model="model",version="{Bundle.open("bundle").version}"}}'
        assert server.metric(f"deploykit_handed_on_total{labels}") == variants.count("full")
        assert server.metric(f"deploykit_expected_handed_on_share{labels}") == accuracy.handed_on / 100

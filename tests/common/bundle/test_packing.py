"""`pack`, and an ONNX graph by itself."""

import json
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import deploykit
from deploykit import BundleError, GateError, Predictor, UnavailableError, UsageError
from deploykit.common.bundle.reader import Bundle
from deploykit.common.tasks.registry import make_task
from deploykit.runtime.media.cpu import CpuFrontEnd
from tests.support import LABELS, photo, run_python, tiny_model

ROOT = Path(__file__).parents[3]
STANDALONE = ROOT / "examples/standalone.py"


def files_in(folder):
    return {path.name for path in folder.iterdir()} - {"manifest.json"}


@pytest.fixture
def packed(int8_bundle, tmp_path):
    return deploykit.pack(int8_bundle, tmp_path / "packed").path


def test_a_packed_bundle_has_one_graph_and_the_same_answers(int8_bundle, packed, photos):
    assert files_in(packed) == {"cpu.onnx", "probes.npz"}
    files = sorted(photos.iterdir())
    with Predictor(int8_bundle, device="cpu") as whole, Predictor(packed, device="cpu") as small:
        assert [small.predict(file) for file in files] == [whole.predict(file) for file in files]
    assert Bundle.open(packed).manifest.packed.source_version == Bundle.open(int8_bundle).version


def test_it_verifies_and_says_what_it_cannot_compare(cli, packed, photos):
    run = cli("verify", "-b", packed)
    assert run.status == 0, run.err
    assert "the accuracy gate cannot run again" in run.out
    assert "packed without its float graph" in cli("verify", photos, "-b", packed).err
    assert "for the CPU, from version" in cli("inspect", packed).out
    assert cli("bench", "-b", packed, "--seconds", 0.05).status == 0
    with pytest.raises(UnavailableError, match="not in float32"):
        Predictor(packed, precision="float32")


def test_it_still_checks_itself(packed, monkeypatch, tmp_path):
    monkeypatch.setenv("DEPLOYKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("deploykit.runtime.engines.base.Runtime._named", lambda _, arrays, *__: {"logits": -arrays[0]})
    with pytest.raises(GateError, match="gives wrong answers"):
        Predictor(packed, runtime="openvino")


@pytest.mark.parametrize(
    ("bundle", "target", "graph", "precision"),
    [
        ("int8_bundle", "gpu", "gpu.onnx", "int8"),
        ("fp16_bundle", None, "gpu.onnx", "float16"),
        ("fp16_bundle", "cpu", "float.onnx", "float32"),
        ("float_bundle", "gpu", "float.onnx", "float32"),
    ],
)
def test_each_target_gets_its_fastest_graph(request, cli, tmp_path, bundle, target, graph, precision):
    flags = ["--target", target] if target else []
    printed = json.loads(cli("pack", "-b", request.getfixturevalue(bundle), "-o", "packed", "--json", *flags).out)
    assert printed["precision"] == precision
    assert files_in(tmp_path / "packed") == {graph, "probes.npz"}
    assert deploykit.verify(tmp_path / "packed", device="cpu")


def test_a_bundle_of_the_first_format_packs(tmp_path):
    old, picture = ROOT / "tests/formats/1/bundle", ROOT / "tests/formats/1/photo.png"
    packed = deploykit.pack(old, tmp_path / "packed").path
    assert Predictor(packed, device="cpu").predict(picture) == Predictor(old, device="cpu").predict(picture)


def test_what_would_lose_something_is_refused(own_bundle, packed, tmp_path):
    with pytest.raises(UsageError, match="would change"):
        deploykit.pack(own_bundle, own_bundle)
    with pytest.raises(UsageError, match="packed for another target"):
        deploykit.pack(packed, tmp_path / "again", target="gpu")
    (own_bundle / "float.onnx").write_bytes((own_bundle / "float.onnx").read_bytes()[::-1])
    with pytest.raises(BundleError, match="does not match its hash"):
        deploykit.pack(own_bundle, packed)
    assert deploykit.verify(packed, device="cpu")


def test_every_graph_holds_its_labels_and_its_preprocessing(int8_bundle):
    manifest = json.loads((int8_bundle / "manifest.json").read_text())
    for name in ("float.onnx", "cpu.onnx", "gpu.onnx"):
        metadata = {entry.key: json.loads(entry.value) for entry in onnx.load(int8_bundle / name).metadata_props}
        assert metadata["deploykit.labels"] == LABELS
        assert metadata["deploykit.preprocessing"] == manifest["preprocessing"]


def test_a_graph_that_swaps_the_channels_itself_says_to_feed_it_rgb(tmp_path):
    bundle = deploykit.export(tiny_model(), channel_order="bgr", out=tmp_path / "bgr")
    metadata = {entry.key: json.loads(entry.value) for entry in onnx.load(bundle / "float.onnx").metadata_props}
    steps = metadata["deploykit.preprocessing"]
    assert (steps["channel_order"], steps["mean"]) == ("rgb", [0.3, 0.4, 0.5])


@pytest.mark.parametrize(("name", "degrees"), [("flower.jpg", 0), ("china.jpg", 90)])
def test_the_standalone_example_gives_predicts_answers(resnet18_pact, tmp_path, name, degrees):
    """The pixels are compared by themselves, since int8 can turn one level in a few of them into 0.06 of a score."""
    graph, file = shutil.copy(resnet18_pact / "cpu.onnx", tmp_path), tmp_path / "photo.png"
    photo(name).rotate(degrees, expand=True).save(file)
    example, manifest = runpy.run_path(STANDALONE), Bundle.open(resnet18_pact).manifest

    pixels = example["pixels_of"](example["upright"](file), example["settings_of"](onnxruntime.InferenceSession(graph)))
    (ours,) = CpuFrontEnd(manifest.input, manifest.preprocessing, manifest.sampling).read(file)[0]
    assert np.abs(pixels.astype(int) - ours).max() <= 1

    run = run_python("-X", "importtime", STANDALONE, graph, file)
    assert "deploykit" not in run.stderr
    scores, labels = zip(*(line.split(" ", 1) for line in run.stdout.splitlines()), strict=True)
    with Predictor(resnet18_pact, runtime="onnxruntime", device="cpu") as predictor:
        expected = torch.tensor(predictor.logits(pixels[None])[0]).softmax(0).topk(5)
        assert labels[0] == predictor.predict(file).predictions[0].label
    assert list(map(float, scores)) == pytest.approx(expected.values.tolist(), abs=1e-4)
    assert labels[0] == manifest.classes.labels[expected.indices[0]]


@pytest.mark.parametrize(
    "changes",
    [
        {"keep_ratio": False},
        {"border": (9, 99, 200), "size_rounding": "nearest_by_ratio", "border_rounding": "nearest"},
        {"border": (114,) * 3, "size_rounding": "nearest_by_scale", "antialias": False},
        {"border": (114,) * 3, "size_rounding": "floor_by_scale", "antialias": False, "pad_at": "corner"},
    ],
)
@pytest.mark.parametrize(("score", "nms"), [("sigmoid", 0.1), ("softmax", None)])
def test_the_standalone_example_finds_predicts_boxes(detector_bundle, tmp_path, changes, score, nms):
    """Random outputs hold many overlapping boxes, which a real network's would not."""
    example, manifest = runpy.run_path(STANDALONE), Bundle.open(detector_bundle).manifest
    steps = manifest.preprocessing.model_copy(update={"keep_ratio": True} | changes)
    meaning = replace(manifest.meaning, score=score, nms=nms, final_activation="none", threshold=0.5)
    settings = example["settings_of"](onnxruntime.InferenceSession(detector_bundle / "float.onnx"))
    settings |= steps.model_dump() | {"score": score, "nms": nms}
    frontend, task = CpuFrontEnd(manifest.input, steps, manifest.sampling), make_task(manifest.classes, meaning)
    random = np.random.default_rng(0)
    logits, corners = random.normal(size=(1, 60, 2)), np.sort(random.random((1, 60, 2, 2)), axis=2).reshape(1, 60, 4)
    for size in [(211, 140), (97, 203), (30, 19)]:
        photo().resize(size).save(tmp_path / "photo.png")
        image, (ours,) = example["upright"](tmp_path / "photo.png"), frontend.read(tmp_path / "photo.png")[0]
        assert np.abs(example["pixels_of"](image, settings).astype(int) - ours).max() <= 2

        answer = task.merge(task.answers({"logits": logits, "boxes": corners}), frontend.framings([size[::-1]]))
        expected = task.show([answer], topk=0)[0].predictions
        boxes = example["in_photo"](corners[0], image, settings)
        found = example["detections"](example["scores_of"](logits[0], settings), boxes, settings, threshold=0.5)
        assert [index for _, index, _ in found] == [each.index for each in expected]
        assert np.allclose([box for *_, box in found], [each.box for each in expected], atol=0.01)


def test_the_standalone_example_prints_a_detectors_boxes(detector_bundle, scenes):
    run = run_python(STANDALONE, detector_bundle / "float.onnx", scenes / "images/3.jpg")
    with Predictor(detector_bundle, precision="float32", device="cpu") as predictor:
        expected = {each.label: each.box for each in predictor.predict(scenes / "images/3.jpg").predictions}
    printed = {label: list(map(float, box)) for _, label, *box in map(str.split, run.stdout.splitlines())}
    assert printed == {name: pytest.approx(expected[name], abs=0.2) for name in ("red", "green")}


def test_the_standalone_example_refuses_a_segmenter(segmenter_bundle):
    with pytest.raises(SystemExit, match="needs task to be classification or detection"):
        runpy.run_path(STANDALONE)["main"](segmenter_bundle / "cpu.onnx", "photo.jpg")

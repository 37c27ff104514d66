import json
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from deploykit import BundleError, Predictor, pack
from deploykit.common.bundle import graphs
from deploykit.common.bundle.reader import Bundle

FORMAT_1 = Path(__file__).parents[2] / "formats" / "1" / "bundle"


def test_format_1_is_read_as_one_classifier_with_described_graphs():
    bundle = Bundle.open(FORMAT_1)
    manifest = bundle.manifest
    assert manifest.format_version == 1
    assert manifest.created is None
    assert manifest.meaning.task == "classification"
    assert [variant.name for variant in manifest.variants] == ["full"]
    assert bundle.reference.file.checked_path().name == "float.onnx"
    assert {graph.file: graph.kind for graph in manifest.graphs.values()} == {
        "float.onnx": graphs.ONNX_FLOAT32,
        "torchscript.pt": graphs.TORCHSCRIPT_FLOAT32,
        "cpu.onnx": graphs.ONNX_INT8_FOR_CPU,
        "gpu.onnx": graphs.ONNX_INT8_FOR_GPU,
    }


def test_a_new_classifier_keeps_the_files_and_keys_of_format_1(int8_bundle):
    old, new = (json.loads((folder / "manifest.json").read_text()) for folder in (FORMAT_1, int8_bundle))
    assert new["format_version"] == 3
    assert set(old["files"]) <= {file.name for file in int8_bundle.iterdir()}
    for section in (None, "graphs", "quantization", "gate", "model"):
        assert set(old.get(section, old)) <= set(new.get(section, new))


def test_a_bundle_says_when_it_was_made(int8_bundle):
    assert timedelta(0) <= datetime.now(UTC) - Bundle.open(int8_bundle).manifest.created < timedelta(days=1)


def test_a_manifest_that_only_claims_format_1_is_called_damaged(tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps({"format": "deploykit-bundle", "format_version": 1}))
    with pytest.raises(BundleError, match="is not of format 1"):
        Bundle.open(tmp_path)


def test_an_old_int8_graph_that_is_far_from_float_and_was_never_gated_does_not_answer(tmp_path, caplog):
    path = shutil.copytree(FORMAT_1, tmp_path / "old") / "manifest.json"
    assert Predictor(path.parent, device="cpu").precision == "int8"
    stored = json.loads(path.read_text())
    for check in stored["checks"]:
        if check["kind"] == "simulation":
            check["error"] = 0.9
    path.write_text(json.dumps(stored))
    assert Bundle.open(path.parent).manifest.precisions == {}  # the gate has vouched for this much
    path.write_text(json.dumps(stored | {"accuracy": None}))
    assert Predictor(path.parent, device="cpu").precision == "float32"
    assert "export the model again" in caplog.text


def test_a_cascade_that_is_packed_in_float_keeps_only_its_full_variant(tmp_path):
    whole = shutil.copytree(FORMAT_1, tmp_path / "whole")
    stored = Bundle.open(whole).manifest.model_dump(mode="json") | {"format_version": 3}
    stored["graphs"]["cpu.fast"] = stored["graphs"]["cpu"] | {"variant": "fast"}
    stored["variants"].insert(0, {"name": "fast", "least_confidence": 0.5})
    (whole / "manifest.json").write_text(json.dumps(stored))
    packed = pack(whole, tmp_path / "packed", precision="float32")
    assert [variant.name for variant in Bundle.open(packed.path).manifest.variants] == ["full"]

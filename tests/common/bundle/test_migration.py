import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from deploykit import BundleError
from deploykit.common.bundle import graphs
from deploykit.common.bundle.reader import Bundle

FORMAT_1 = Path(__file__).parents[2] / "formats" / "1" / "bundle"


def test_format_1_is_read_as_one_classifier_with_described_graphs():
    bundle = Bundle.open(FORMAT_1)
    manifest = bundle.manifest
    assert manifest.format_version == 1
    assert manifest.created is None
    assert manifest.task == "classification"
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
    assert set(old["files"]) <= set(new["files"])
    for section in (None, "graphs", "quantization", "gate", "model"):
        assert set(old.get(section, old)) <= set(new.get(section, new))


def test_a_bundle_says_when_it_was_made(int8_bundle):
    assert timedelta(0) <= datetime.now(UTC) - Bundle.open(int8_bundle).manifest.created < timedelta(days=1)


def test_a_manifest_that_only_claims_format_1_is_called_damaged(tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps({"format": "deploykit-bundle", "format_version": 1}))
    with pytest.raises(BundleError, match="is not of format 1"):
        Bundle.open(tmp_path)

import json
import os

import pytest

from deploykit import BundleError, Predictor


def edit_manifest(bundle, **changes):
    path = bundle / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def flip_a_byte(bundle):
    data = bytearray((bundle / "float.onnx").read_bytes())
    data[len(data) // 2] ^= 1
    (bundle / "float.onnx").write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip_a_byte, "float.onnx does not match its hash"),
        (lambda bundle: (Predictor(bundle, device="cpu"), flip_a_byte(bundle)), "its hash"),  # its engine is cached
        (lambda bundle: edit_manifest(bundle, files={}), "does not list float.onnx"),
        (lambda bundle: os.truncate(bundle / "float.onnx", 10), "float.onnx has 10 bytes"),
        (lambda bundle: (bundle / "probes.npz").unlink(), "probes.npz is missing"),
        (lambda bundle: (bundle / "manifest.json").unlink(), "is not a bundle"),
        (lambda bundle: (bundle / "manifest.json").write_text("{"), "manifest.json is not JSON"),
        (lambda bundle: edit_manifest(bundle, score="odd"), "is wrong at score"),
        (lambda bundle: edit_manifest(bundle, format_version=99, more=1), "has format 99.*upgrade deploykit"),
        (lambda bundle: edit_manifest(bundle, files={"../x": {"sha256": "", "size": 0}}), "is wrong at files"),
    ],
)
def test_a_damaged_or_newer_bundle_is_refused_by_name(own_bundle, damage, message):
    damage(own_bundle)
    with pytest.raises(BundleError, match=message) as refusal:
        Predictor(own_bundle, device="cpu")
    assert str(own_bundle) in str(refusal.value)


def test_a_moved_bundle_works_and_is_never_written_to(own_bundle, float_bundle, photos):
    moved = own_bundle.rename(own_bundle.with_name("moved é"))
    before = {path: path.stat().st_mtime_ns for path in (moved, *moved.iterdir())}
    with Predictor(moved) as ours, Predictor(float_bundle) as original:
        assert ours.predict(photos / "00.jpg") == original.predict(photos / "00.jpg")
    assert {path: path.stat().st_mtime_ns for path in (moved, *moved.iterdir())} == before

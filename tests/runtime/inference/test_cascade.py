"""A bundle of two variants, put together from two exports. Each export alone gives the expected answers."""

import json
import shutil
import statistics

import pytest

import deploykit
from deploykit import BundleError, InputError, Predictor
from tests.support import tiny_model


@pytest.fixture(scope="module")
def cheap_bundle(tmp_path_factory):
    return deploykit.export(tiny_model(seed=3), input_size=(24, 24), out=tmp_path_factory.mktemp("cheap") / "bundle")


def with_cheap_variant(folder, cheap_bundle, least_confidence):
    manifest, cheap = (json.loads((each / "manifest.json").read_text()) for each in (folder, cheap_bundle))
    for theirs, ours in (("float.onnx", "small.onnx"), ("probes.npz", "probes.small.npz")):
        shutil.copy(cheap_bundle / theirs, folder / ours)
        manifest["files"][ours] = cheap["files"][theirs]
    manifest["graphs"]["small"] = cheap["graphs"]["float"] | {"file": "small.onnx", "variant": "small"}
    variant = {"name": "small", "input": cheap["input"], "preprocessing": cheap["preprocessing"]}
    manifest["variants"].insert(0, variant | {"least_confidence": least_confidence})
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


def best_of(bundle, files, **options):
    with Predictor(bundle, device="cpu", **options) as predictor:
        return [result.predictions[0] for result in predictor.predict_many(files)]


def test_the_first_variant_answers_where_it_is_sure_and_the_last_elsewhere(own_bundle, cheap_bundle, photos):
    files = sorted(photos.iterdir())
    cheap, full = best_of(cheap_bundle, files), best_of(own_bundle, files)
    threshold = statistics.median(each.score for each in cheap)
    expected = [first if first.score >= threshold else last for first, last in zip(cheap, full, strict=True)]
    actual = best_of(with_cheap_variant(own_bundle, cheap_bundle, threshold), files)
    assert [each.index for each in actual] == [each.index for each in expected]
    assert [each.score for each in actual] == pytest.approx([each.score for each in expected], abs=1e-4)


def test_a_bad_file_stays_an_error_and_verify_checks_both_variants(own_bundle, cheap_bundle, cli):
    bundle = with_cheap_variant(own_bundle, cheap_bundle, 0.5)
    with Predictor(bundle) as predictor, pytest.raises(InputError):
        predictor.predict(b"no photo")
    run = cli("verify", "-b", bundle)
    assert run.status == 0
    assert "small: eager model -> small graph (float32) on openvino" in run.out


def test_a_runtime_without_a_graph_for_the_cheap_variant_says_so(own_bundle, cheap_bundle, photos, caplog):
    files = [photos / "00.jpg"]
    full = best_of(own_bundle, files, runtime="torchscript")
    assert best_of(with_cheap_variant(own_bundle, cheap_bundle, 0), files, runtime="torchscript") == full
    assert "The variant small has no float32 graph for torchscript" in caplog.text


def test_a_variant_that_would_hide_the_next_is_refused(own_bundle, cheap_bundle):
    with pytest.raises(BundleError, match="every variant needs a least_confidence"):
        Predictor(with_cheap_variant(own_bundle, cheap_bundle, None))

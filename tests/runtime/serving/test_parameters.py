"""A parameter is honoured or refused, and never ignored."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from urllib3 import encode_multipart_formdata

import deploykit
from deploykit import Predictor
from tests.server import serving
from tests.support import leaves, tiny_model


@pytest.fixture(scope="module")
def binary_bundle(tmp_path_factory):
    out = tmp_path_factory.mktemp("binary") / "bundle"
    return deploykit.export(tiny_model(classes=2), threshold=1e-9, device="cpu", out=out)


@pytest.fixture(scope="module")
def server(float_bundle, detector_bundle, binary_bundle):
    others = ("-b", f"boxes={detector_bundle}", "-b", f"binary={binary_bundle}")
    with serving(f"model={float_bundle}", *others, "--max-wait-ms", 50) as started:
        yield started


def infer(server, model, **fields):
    tensor = {"name": "pixels", "datatype": "UINT8", "shape": [8, 32, 32, 3], "data": leaves(8).tolist()}
    return server.request(f"/v2/models/{model}_network/infer", json.dumps({"inputs": [tensor], **fields}))


def test_requests_that_arrive_together_each_get_their_own_threshold(server, detector_bundle, scenes):
    photo, thresholds = (scenes / "images/2.jpg").read_bytes(), (0, 0.5, 1)
    with ThreadPoolExecutor(3) as pool:
        responses = list(
            pool.map(lambda at: server.request(f"/models/boxes/predict?threshold={at}", photo), thresholds)
        )
    for threshold, response in zip(thresholds, responses, strict=True):
        with Predictor(detector_bundle, device="cpu", threshold=threshold) as predictor:
            assert len(response.json["predictions"]) == len(predictor.predict(photo).predictions)
    assert len({len(response.json["predictions"]) for response in responses}) == 3


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/predict?top_k=3", "did you mean 'topk'"),
        ("/predict?topk=1&topk=2", "more than once"),
        ("/predict?threshold=0.8", "task is classification"),
        ("/models/boxes/predict?threshold=80", "less than or equal to 1"),
        ("/models/boxes/predict?threshold=nan", "threshold"),
        ("/v2/models/boxes/infer?threshold=0.8", "none in its URL"),
    ],
)
def test_a_parameter_that_cannot_be_honoured_gets_422(server, photos, path, cause):
    response = server.request(path, (photos / "00.jpg").read_bytes())
    assert (response.status, cause in response.json["error"]) == (422, True)


def test_a_parameter_in_the_form_is_sent_to_the_url(server):
    body, kind = encode_multipart_formdata([("files", ("a.jpg", b"")), ("threshold", "0.8")])
    response = server.request("/models/boxes/predict", body, {"Content-Type": kind})
    assert (response.status, "?threshold=" in response.json["error"]) == (422, True)


def test_the_protocol_applies_the_stored_threshold_and_a_requests_own(server):
    outputs = infer(server, "binary", parameters={"threshold": 0.5}).json["outputs"]
    found = {each["name"]: np.reshape(each["data"], each["shape"]) for each in outputs}
    assert np.array_equal(found["decisions"], found["scores"] > 0.5)
    assert found["decisions"][:, 0].any()

    best = {"name": "scores", "parameters": {"classification": 1}}
    classes, decisions = infer(server, "binary", outputs=[best, {"name": "decisions"}]).json["outputs"]
    assert [text.split(":")[1] for text in classes["data"]] == ["1"] * 8
    assert decisions["data"] == [0, 1] * 8
    assert [each["name"] for each in infer(server, "binary").json["outputs"]] == ["logits", "scores"]


@pytest.mark.parametrize(
    "fields",
    [
        {"outputs": None, "parameters": None, "id": None},
        {
            "outputs": [
                {"name": "logits", "parameters": None},
                {"name": "scores", "parameters": {"classification": None}},
            ]
        },
        {"model_name": "model", "parameters": {"priority": 1, "timeout": 5, "content_type": "np"}},
    ],
)
def test_in_the_protocol_a_null_or_a_hint_changes_nothing(server, fields):
    assert infer(server, "model", **fields).json["outputs"] == infer(server, "model").json["outputs"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"parameters": {"treshold": 0.5}}, "did you mean 'threshold'"),
        ({"parameters": {"threshold": 0.5}}, "task is classification"),
        ({"threshold": 0.5}, "there is no 'threshold'"),
        ({"outputs": [{"name": "scores", "parameters": {"shared_memory_region": "a"}}]}, "shared_memory_region"),
    ],
)
def test_the_protocol_refuses_what_it_would_ignore(server, fields, cause):
    response = infer(server, "model", **fields)
    assert (response.status, cause in response.json["error"]) == (400, True)

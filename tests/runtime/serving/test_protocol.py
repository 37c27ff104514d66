"""With NVIDIA's own client."""

import json

import numpy as np
import pytest

from deploykit import Predictor
from tests.support import leaves, need, write_video


@pytest.fixture(scope="module")
def http():
    need("tritonclient", "dev")
    import tritonclient.http

    return tritonclient.http


@pytest.fixture
def client(http, server):
    with http.InferenceServerClient(f"127.0.0.1:{server.port}") as opened:
        yield opened


@pytest.fixture(scope="module")
def predictor(int8_bundle):
    return Predictor(int8_bundle, device="cpu")


def tensor(http, name, values, datatype, binary=True):
    return [http.InferInput(name, list(values.shape), datatype).set_data_from_numpy(values, binary)]


def test_health_and_metadata(client, server):
    assert server.request("/v2/").json == client.get_server_metadata()
    assert (client.is_server_live(), client.is_server_ready(), client.is_model_ready("model", "1")) == (True,) * 3
    assert not client.is_model_ready("other")
    assert not client.is_model_ready("model", "2")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert client.get_model_metadata("model_network")["inputs"] == [
        {"name": "pixels", "datatype": "UINT8", "shape": [-1, 32, 32, 3]}
    ]


@pytest.mark.parametrize("binary_out", [None, False, True])
@pytest.mark.parametrize("binary_in", [False, True])
def test_pixels_give_the_predictors_logits(http, client, predictor, binary_in, binary_out):
    outputs = None if binary_out is None else [http.InferRequestedOutput("logits", binary_out)]
    result = client.infer(
        "model_network", tensor(http, "pixels", leaves(5), "UINT8", binary_in), outputs=outputs, request_id="7"
    )
    assert np.array_equal(result.as_numpy("logits"), predictor.logits(leaves(5)))
    assert result.get_response()["id"] == "7"


def test_files_give_the_predictors_classes(http, client, predictor, photos, tmp_path):
    files = [(photos / "00.jpg").read_bytes(), write_video(tmp_path / "a.mp4").read_bytes()]
    expected = [
        [
            f"{np.float32(each.score):f}:{each.index}:{each.label}".encode()
            for each in predictor.predict(data, 2).predictions
        ]
        for data in files
    ]
    best = [http.InferRequestedOutput("scores", class_count=2)]
    assert (
        client.infer("model", tensor(http, "encoded", np.array(files, object), "BYTES"), outputs=best)
        .as_numpy("scores")
        .tolist()
        == expected
    )
    as_for_dali = tensor(http, "encoded", np.frombuffer(files[0], np.uint8)[None], "UINT8")
    assert client.infer("model", as_for_dali, outputs=best).as_numpy("scores").tolist() == expected[:1]


def test_the_client_is_told_which_row_is_bad(http, client, photos):
    with pytest.raises(http.InferenceServerException, match="row 1: is not a photo or video"):
        client.infer(
            "model", tensor(http, "encoded", np.array([(photos / "00.jpg").read_bytes(), b"words"], object), "BYTES")
        )


@pytest.mark.parametrize(
    ("changes", "status", "cause"),
    [
        ({"name": "image"}, 400, "takes pixels"),
        ({"datatype": "FP32"}, 400, "must be UINT8"),
        ({"shape": [1, 3, 32, 32]}, 400, "must have the shape"),
        ({"shape": [-1, 32, 32, 3]}, 400, "wrong at inputs.0.shape.0"),
        ({"shape": [10**9, 32, 32, 3]}, 413, "up to 16 inputs"),
        ({"data": [0] * 5}, 400, "is not UINT8 of shape"),
        ({"data": [256] * 3072}, 400, "is not UINT8 of shape"),
        ({"data": ["0"] * 3072}, 400, "is not UINT8 of shape"),
        ({"data": [[0], 0]}, 400, "is not UINT8 of shape"),
        ({"parameters": {"binary_data_size": 3072}}, 400, "does not match the 0 bytes"),
    ],
)
def test_a_wrong_tensor_is_refused_with_its_cause(server, changes, status, cause):
    given = {"name": "pixels", "datatype": "UINT8", "shape": [1, 32, 32, 3], "data": [0] * 3072} | changes
    response = server.request("/v2/models/model_network/infer", json.dumps({"inputs": [given]}))
    assert (response.status, cause in response.json["error"]) == (status, True)

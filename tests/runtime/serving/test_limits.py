"""Clients that are slow, silent or gone, and requests that would cost without bound."""

import json
import signal
import socket
import time
import tracemalloc

import numpy as np
import pytest

from deploykit import Predictor
from deploykit.runtime.serving import tensors
from deploykit.runtime.serving.settings import RefusedError
from tests.server import serving
from tests.support import eventually, leaves, write_video

SHORT_TIMEOUTS = """
import functools, deploykit.cli.serve as command
command.ServerSettings = functools.partial(command.ServerSettings, stall_seconds=1, header_seconds=1)
"""
# A video's decoding never ends, and an upload of one byte meets a fault of ours.
FAULTY = """
import itertools
from deploykit.runtime.media import container, cpu

def endless(own):
    for _ in itertools.count():
        own.container.seek(0)
        for packet in own.packets():
            if packet.size:
                yield from own.decode(packet)

container.OpenVideo.frames = endless
load = cpu.CpuFrontEnd.load
cpu.CpuFrontEnd.load = lambda own, sources: 1 / 0 if sources[0] == b"x" else load(own, sources)
"""


@pytest.fixture(scope="module")
def impatient(int8_bundle):
    with serving(int8_bundle, prelude=SHORT_TIMEOUTS) as server:
        yield server


def test_an_upload_that_trickles_gives_up_its_place(impatient):
    connection = impatient.begin(bytes(2_000_000), sent=1_900_000)  # a quick start earns it no time
    eventually(lambda: impatient.metric("deploykit_queued_inputs") == 1)

    def trickled_until_refused():
        connection.send(b"x")  # far more often than the time for a stall
        time.sleep(0.1)
        return impatient.metric("deploykit_queued_inputs") == 0

    eventually(trickled_until_refused)
    response = impatient.answer(connection)
    assert response.status == 408
    assert "less than 8,000 bytes a second" in response.json["error"]


@pytest.mark.parametrize("sent", [b"", b"GET / HT", b"GET /health/live HTTP/1.1\r\nHost: a\r\n\r\nGET / HT"])
def test_a_connection_whose_headers_never_come_is_closed(impatient, sent):
    with socket.create_connection(("127.0.0.1", impatient.port), timeout=30) as connection:
        connection.sendall(sent)
        received = connection.makefile("rb").read()
    assert received.count(b"200 OK") == sent.count(b"\r\n\r\n")


@pytest.mark.parametrize("path", ["/health/live", "/health/ready", "/v2/health/ready", "/v2/models/model/ready", "/"])
def test_head_is_answered_as_get_is_without_a_body(server, path):
    connection = server.connect()
    connection.request("HEAD", path)
    response = connection.getresponse()
    assert (response.status, response.read()) == (200, b"")
    connection.request("GET", "/health/live")
    assert server.answer(connection).json == {"live": True}


def test_a_raw_binary_request_gets_a_binary_answer(server, int8_bundle, photos):
    with Predictor(int8_bundle, device="cpu") as predictor:
        best = predictor.predict(photos / "00.jpg").predictions[0]
        logits = predictor.logits(leaves(1))[0]

    def first_output(model, body):
        connection = server.connect()
        connection.request("POST", f"/v2/models/{model}/infer", body, {tensors.HEADER_LENGTH: "0"})
        response = connection.getresponse()
        return np.frombuffer(response.read()[int(response.headers[tensors.HEADER_LENGTH]) :], "<f4")[:10]

    assert first_output("model", (photos / "00.jpg").read_bytes())[best.index] == pytest.approx(best.score, abs=1e-5)
    assert first_output("model_network", leaves(1).tobytes()) == pytest.approx(logits, abs=1e-4)
    assert server.request("/v2/models/model_network/infer", b"short", {tensors.HEADER_LENGTH: "0"}).status == 400


@pytest.mark.parametrize("odd", ["x" * 20_000, ["x" * 20_000], None, 10**400], ids=["text", "list", "null", "huge"])
def test_one_odd_value_among_many_numbers_costs_no_memory(odd):
    body = {"inputs": [{"name": "pixels", "datatype": "UINT8", "shape": [25_001], "data": [*[0] * 25_000, odd]}]}
    tracemalloc.start()
    try:
        with pytest.raises(RefusedError) as refusal:
            tensors.numbers(tensors.parse(json.dumps(body).encode(), None)[0].inputs[0], b"", "uint8")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert refusal.value.status == 400
    assert peak < 10**7


def test_work_that_nobody_waits_for_is_cancelled_and_a_fault_is_logged_with_its_traceback(int8_bundle, tmp_path):
    endless = write_video(tmp_path / "a.avi", codec="mpeg4").read_bytes()
    with serving(int8_bundle, "--drain-seconds", 1, prelude=FAULTY, DEPLOYKIT_THREADS="1") as server:
        leaving = server.begin(endless, sent=len(endless))
        eventually(lambda: server.metric("deploykit_batch_size_count") == 1)
        leaving.close()
        assert server.request("/predict", write_video(tmp_path / "a.mp4").read_bytes()).status == 200
        assert server.request("/predict", b"x").status == 500

        decoding, uploading = server.begin(endless, sent=len(endless)), server.begin(endless, sent=10)
        eventually(lambda: server.metric("deploykit_queued_inputs") == 2)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(25) == 0
        assert [server.answer(connection).status for connection in (decoding, uploading)] == [503, 503]
        log = server.process.stderr.read()
    assert "ZeroDivisionError" in log
    assert log.count("Traceback") == 1

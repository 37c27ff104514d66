"""What a stranger's uploads can cost, with a segmenter, whose answers are far larger than its inputs."""

import json
import re
import socket
import struct
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from urllib3 import encode_multipart_formdata

from deploykit import Predictor
from deploykit.runtime.serving import tensors
from deploykit.runtime.serving.budgets import PixelBudget
from tests.server import serving
from tests.shapes import scene
from tests.support import encoded, eventually

INFER = "/v2/models/model/infer"
# Clients get less time, and whatever works through a mask fails if it runs on the event loop.
PRELUDE = """
import functools, threading, deploykit.cli.serve as command
from deploykit.runtime.serving import responses
from deploykit.common.tasks.segmentation import Segmentation

def off_the_loop(function):
    return lambda *a, **k: 1 / 0 if threading.current_thread() is threading.main_thread() else function(*a, **k)

command.ServerSettings = functools.partial(command.ServerSettings, stall_seconds=3)
Segmentation.show, Segmentation.as_array = map(off_the_loop, (Segmentation.show, Segmentation.as_array))
responses.respond = off_the_loop(responses.respond)
"""


@pytest.fixture(scope="module")
def server(segmenter_bundle):
    with serving(segmenter_bundle, "--max-in-flight-mb", 40, prelude=PRELUDE, DEPLOYKIT_THREADS="1") as started:
        yield started


def blank(width, height):
    return encoded(Image.new("1", (width, height)), "PNG")


def infer_request(*files, **parameters):
    rows = b"".join(struct.pack("<I", len(data)) + data for data in files)
    tensor = {"name": "encoded", "datatype": "BYTES", "shape": [len(files)]}
    tensor["parameters"] = {"binary_data_size": len(rows)}
    header = json.dumps({"inputs": [tensor], "parameters": parameters}).encode()
    return header + rows, {tensors.HEADER_LENGTH: str(len(header))}


def test_the_servers_own_limits_refuse_what_is_small_to_send_and_large_to_decode(server):
    for body, variable in (
        (blank(8000, 8000), "IMAGE_PIXELS"),
        (blank(1, 300_000), "IMAGE_PIXELS"),
        (b"YUV4MPEG2 W7680 H4320 F25:1 C420\nFRAME\n", "FRAME_PIXELS"),
    ):
        response = server.request("/predict", body)
        assert (response.status, f"raise DEPLOYKIT_MAX_{variable}" in response.json["error"]) == (422, True)


def test_the_masks_of_a_request_do_not_pile_up(server):
    def peak_after(count):
        body, kind = encode_multipart_formdata([("files", ("a.jpg", photo))] * count)
        assert len(server.request("/predict", body, {"Content-Type": kind}).json) == count
        return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])

    photo = encoded(Image.new("RGB", (2500, 1700)), "JPEG")
    few = peak_after(2)
    assert peak_after(24) - few < 12 * 2 * 2500 * 1700  # half of what their masks would take


def test_masks_of_two_sizes_are_filled_up_in_one_tensor(server, segmenter_bundle):
    photos = [encoded(scene(0, *size)[0], "PNG") for size in ((200, 120), (150, 180))]
    (output,) = server.request(INFER, *infer_request(*photos)).json["outputs"]
    expected = np.full((2, 180, 200), -1)
    with Predictor(segmenter_bundle, device="cpu") as predictor:
        expected[0, :120], expected[1, :, :150] = (predictor.predict(photo).mask for photo in photos)
    assert np.array_equal(np.reshape(output["data"], output["shape"]), expected)


@pytest.mark.parametrize("sizes", [[(60_000, 2), (2, 60_000)], [(2000, 1000)] * 8])
def test_an_answer_that_could_never_fit_is_refused(server, sizes):
    response = server.request(INFER, *infer_request(*(blank(*size) for size in sizes)))
    assert (response.status, "--max-in-flight-mb" in response.json["error"]) == (413, True)
    eventually(lambda: server.metric("deploykit_bytes_in_flight") == 0)


def test_uploads_share_one_budget_and_small_requests_go_on(server):
    body = bytes(30_000_000)
    first = server.begin(body, sent=29_000_000)
    eventually(lambda: server.metric("deploykit_bytes_in_flight") == 28_000_000)
    assert server.answer(server.begin(body, sent=10)).status == 503
    assert server.request("/predict", blank(64, 64)).status == 200
    first.close()
    eventually(lambda: server.metric("deploykit_bytes_in_flight") == 0)


def test_an_answer_counts_until_it_is_read_and_a_client_that_does_not_read_is_dropped(server):
    connection = server.connect()
    connection.connect()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
    connection.request("POST", INFER, *infer_request(blank(2000, 2000), binary_data_output=True))
    assert connection.getresponse().status == 200
    assert server.metric("deploykit_bytes_in_flight") > 16_000_000
    eventually(lambda: server.metric("deploykit_bytes_in_flight") == 0)
    connection.close()


def test_a_large_photo_waits_for_room_and_a_small_one_does_not():
    budget, order = PixelBudget(cores=1), []

    def decode(name, pixels):
        with budget.take(pixels):
            order.append(name)

    with budget.take(50_000_000):
        (waiting := threading.Thread(target=decode, args=("large", 12_000_000))).start()
        decode("small", 2_000_000)
        waiting.join(0.05)
        order.append("first")
    waiting.join()
    assert order == ["small", "first", "large"]


def test_a_tensor_in_json_takes_little_more_than_its_text():
    values = np.random.default_rng(0).normal(size=(2, 50_000)).astype(np.float32)
    tensor = {"data": values.tolist(), "name": "pixels", "datatype": "FP32", "shape": values.shape}
    body = json.dumps({"id": '"data": [1]', "inputs": [tensor]}, indent=1).encode()
    (parsed,) = tensors.parse(body, None)[0].inputs
    assert np.array_equal(tensors.numbers(parsed, b"", "float32"), values)

    lists = b'{"inputs": [{"name": "a", "datatype": "FP32", "shape": [1], "data": [%b0]}]}' % (b"[]," * 10**6)
    tracemalloc.start()
    tensors.parse(lists, None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * len(lists)

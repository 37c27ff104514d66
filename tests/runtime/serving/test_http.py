import asyncio
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import pytest
from urllib3 import encode_multipart_formdata

from deploykit import Limits, Predictor
from deploykit.common.bundle.reader import Bundle
from deploykit.runtime.inference.cascade import Cascade
from deploykit.runtime.serving.queues import Batcher
from deploykit.runtime.serving.request_log import RequestRecord
from deploykit.runtime.serving.server import warn_if_open
from deploykit.runtime.serving.service import Service
from deploykit.runtime.serving.settings import RefusedError, ServerSettings
from deploykit.runtime.serving.uploads import Upload, chunks
from tests.server import serving
from tests.support import encoded, eventually, photo, write_video

LARGE = encoded(photo().resize((800, 600)), "BMP")  # too large to be held in memory


@pytest.fixture(scope="module")
def expected(int8_bundle):
    with Predictor(int8_bundle, device="cpu") as predictor:
        yield lambda data, name="<body>", topk=5: predictor.predict(data, topk).to_dict() | {"input": name}


def multipart(server, *fields):
    body, kind = encode_multipart_formdata(fields)
    return server.request("/predict", body, {"Content-Type": kind})


def test_a_body_gets_the_object_that_predict_gives(server, expected, tmp_path):
    for data in (encoded(photo(), "JPEG"), LARGE, write_video(tmp_path / "a.mp4").read_bytes()):
        assert server.request("/predict?topk=3", data).json == expected(data, topk=3)
    assert not list(server.temporary.iterdir())


def test_multipart_gets_a_list_with_a_bad_files_error_in_its_place(server, expected):
    response = multipart(server, ("a", ("café.bmp", LARGE)), ("note", "text"), ("a", ("../b.bmp", LARGE[:-999])))
    good, bad = response.json
    assert (response.status, good, bad["input"]) == (200, expected(LARGE, "café.bmp"), "../b.bmp")
    assert "truncated" in bad["error"]
    assert str(server.temporary) not in response.text
    assert not list(server.temporary.iterdir())


def test_a_path_that_a_client_names_is_never_read(server, photos):
    path = str(photos / "00.jpg")
    assert server.request("/predict", path).status == 422
    assert server.request("/predict", f"ffconcat version 1.0\nfile {path}\n").status == 422
    assert multipart(server, ("files", path)).status == 400
    assert multipart(server, ("files", (path, b""))).json == [{"input": path, "error": "is empty"}]


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "cause"),
    [
        ("/predict", b"", {}, 422, "is empty"),
        ("/predict?topk=0", b"x", {}, 422, "topk"),
        ("/predict", b"x", {"Content-Type": "multipart/form-data"}, 400, "no boundary"),
        ("/predict", b"--b\r\n\x00\r\n\r\n", {"Content-Type": "multipart/form-data; boundary=b"}, 400, "malformed"),
        (
            "/predict",
            b"--b\r\nA: b\r\n\r\ncut",
            {"Content-Type": "multipart/form-data; boundary=b"},
            400,
            "ends before",
        ),
        ("/predict", b"x", {"Content-Encoding": "gzip"}, 415, "without compression"),
        ("/nowhere", None, {}, 404, "Not Found"),
    ],
)
def test_a_bad_request_gets_a_4xx_with_its_cause(server, path, body, headers, status, cause):
    response = server.request(path, body, headers)
    assert (response.status, cause in response.json["error"]) == (status, True)


def test_the_size_limit_applies_before_the_upload_ends(server):
    assert server.answer(server.begin(bytes(4_000_000), sent=10)).status == 413
    endless = server.connect()
    endless.putrequest("POST", "/predict")
    endless.putheader("Transfer-Encoding", "chunked")
    endless.endheaders((b"100000\r\n" + bytes(2**20) + b"\r\n") * 3)  # and no last chunk
    assert server.answer(endless).status == 413
    assert not list(server.temporary.iterdir())


def test_a_client_that_leaves_takes_its_file_and_its_place_along(server):
    connection = server.begin(LARGE, sent=1_200_000)
    eventually(lambda: list(server.temporary.iterdir()))
    connection.close()
    eventually(lambda: server.metric("deploykit_queued_inputs") == 0)
    assert not list(server.temporary.iterdir())


def test_a_stalled_upload_gives_up_its_place():
    class Stalled:
        headers = {}  # noqa: RUF012

        async def stream(self):
            yield await asyncio.Future()

    async def read():
        return await anext(chunks(Stalled(), 10, ServerSettings(stall_seconds=0.01)))

    with pytest.raises(RefusedError, match="Nothing came"):
        asyncio.run(read())


def test_a_full_queue_gets_503_and_then_recovers(server, expected, photos):
    data = (photos / "00.jpg").read_bytes()
    waiting = [server.begin(data, sent=10) for _ in range(16)]
    eventually(lambda: server.metric("deploykit_queued_inputs") == 16)
    refused = server.request("/predict", data)
    assert (refused.status, refused.headers["Retry-After"], server.request("/health/ready").status) == (503, "1", 200)
    for connection in waiting:
        connection.send(data[10:])
    assert [server.answer(connection).json for connection in waiting] == [expected(data)] * 16
    assert server.metric('deploykit_requests_total{route="/predict",status="503"}') == 1
    assert multipart(server, *[("a", ("a.jpg", data))] * 17).status == 413


def test_concurrent_requests_share_a_batch_and_a_bad_one_harms_no_other(int8_bundle, expected, photos):
    bodies = [
        b"\xff\xd8\xff broken" if number % 4 == 0 else (photos / f"{number:02}.jpg").read_bytes()
        for number in range(12)
    ]
    with serving(int8_bundle, "--max-wait-ms", 60_000) as server, ThreadPoolExecutor(12) as pool:
        responses = list(pool.map(lambda body: server.request("/predict", body), bodies))
        assert (server.metric("deploykit_batch_size_count"), server.metric("deploykit_batch_size_sum")) == (3, 12)
    for number, (body, response) in enumerate(zip(bodies, responses, strict=True)):
        assert response.json == expected(body) if number % 4 else response.status == 422


def test_a_fault_in_a_batch_costs_only_its_own_input():
    async def run():
        batcher = Batcher(lambda numbers: [1 / number for number in numbers], 3, 1, 60)
        return await asyncio.gather(*map(batcher.submit, (1, 0, 2)), return_exceptions=True)

    first, fault, last = asyncio.run(run())
    assert (first, type(fault), last) == (1, ZeroDivisionError, 0.5)


def test_a_video_that_takes_for_ever_holds_up_no_photo(int8_bundle, photos, tmp_path):
    video, still, release = (
        write_video(tmp_path / "a.mp4").read_bytes(),
        (photos / "00.jpg").read_bytes(),
        threading.Event(),
    )
    cascade = Cascade.open(Bundle.open(int8_bundle), "auto", "cpu", "cpu", "auto", Limits())

    class Slow:
        batch_size = 1

        def load(self, sources):
            assert video not in sources or release.wait(120)
            return cascade.frontend.load(sources)

    def score(service, data):
        (upload := Upload("a", ExitStack())).write(data)
        return asyncio.ensure_future(service.answer([upload], lambda _, answered: answered, RequestRecord("")))

    async def run():
        slow = replace(cascade, variants=(replace(cascade.variants[0], frontend=Slow()),))
        service = Service({"model": int8_bundle}, lambda _: slow, ServerSettings()).slot().current
        videos = [score(service, video) for _ in range(8)]
        assert (await score(service, still))[0].frames is None
        with pytest.raises(RefusedError, match="queue of videos is full"):
            await score(service, video)
        assert not any(task.done() for task in videos)
        release.set()
        assert [len(scored.frames) for (scored,) in await asyncio.gather(*videos)] == [8] * 8

    asyncio.run(run())


def test_sigterm_drains_and_torch_was_never_needed(int8_bundle, expected):
    with serving(int8_bundle) as server:
        connection = server.begin(LARGE, sent=1_200_000)
        eventually(lambda: list(server.temporary.iterdir()))
        server.process.send_signal(signal.SIGTERM)

        def stopped_listening():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", server.port)) != 0

        eventually(stopped_listening)
        connection.send(LARGE[1_200_000:])
        assert server.answer(connection).json == expected(LARGE)
        assert server.process.wait(60) == 0
        logged, needed_torch = server.process.stdout.read().splitlines()
        assert "status=200" in logged
        assert needed_torch == "False"
        assert not list(server.temporary.iterdir())


def test_a_token_guards_all_but_health_and_the_pages(int8_bundle):
    with serving(int8_bundle, DEPLOYKIT_TOKEN="sesame") as server:
        for path, body in (("/predict", LARGE[:99]), ("/metrics", None), ("/v2/models/model", None)):
            statuses = [
                server.request(path, body, {"Authorization": given}).status
                for given in ("", "Bearer sesam", "Bearer sesame")
            ]
            assert statuses == [401, 401, 422 if body else 200]
        assert [server.request(path).status for path in ("/", "/docs", "/health/live", "/v2/health/ready")] == [200] * 4
        assert {"/predict", "/v2/models/{name}/infer"} < set(server.request("/openapi.json").json["paths"])


@pytest.mark.parametrize(
    ("address", "token", "warns"), [("0.0.0.0", None, True), ("0.0.0.0", "a", False), ("::1", None, False)]
)
def test_listening_wider_without_a_token_warns(caplog, address, token, warns):
    warn_if_open(address, token)
    assert ("set DEPLOYKIT_TOKEN" in caplog.text) == warns


def test_a_port_in_use_and_an_empty_token_are_refused(server, cli, int8_bundle):
    run = cli("serve", "-b", int8_bundle, "--port", server.port)
    assert (run.status, "choose another --host or --port" in run.err) == (1, True)
    assert cli("serve", "-b", int8_bundle, "--token", "").status == 2


def test_a_wrong_method_is_told_the_right_one(server):
    response = server.request("/predict")
    assert (response.status, response.headers["Allow"]) == (405, "POST")


def test_curl_is_told_how_to_send_a_file(server):
    assert "--data-binary @" in server.request("/predict", b"photo.jpg", {"User-Agent": "curl/8.5.0"}).json["hint"]
    assert "hint" not in server.request("/predict", b"photo.jpg").json

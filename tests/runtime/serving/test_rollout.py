"""Several models, new versions of them, and what says which one answered."""

import asyncio
import hashlib
import json
import shutil
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from urllib3 import encode_multipart_formdata

import deploykit
from deploykit.common.bundle.reader import Bundle
from deploykit.runtime.inference.cascade import Cascade
from deploykit.runtime.serving.request_log import RequestRecord
from deploykit.runtime.serving.service import Service
from deploykit.runtime.serving.settings import ServerSettings
from tests.server import serving
from tests.support import eventually, leaves, need, tiny_model

LOAD = "/v2/repository/models/model/load"
QUICK_WATCH = """
import functools, deploykit.cli.serve as command
command.ServerSettings = functools.partial(command.ServerSettings, watch_seconds=0.05)
"""


def version_of(bundle):
    return hashlib.sha256((bundle / "manifest.json").read_bytes()).hexdigest()[:12]


@pytest.fixture(scope="module")
def other_bundle(tmp_path_factory):
    return deploykit.export(tiny_model(seed=1), max_batch=4, device="cpu", out=tmp_path_factory.mktemp("v2") / "other")


@pytest.fixture(scope="module")
def photo(photos):
    return (photos / "00.jpg").read_bytes()


@pytest.fixture(scope="module")
def best_classes(float_bundle, other_bundle, photo):
    """For each version, what it makes of the photo."""
    results = {
        version_of(each): deploykit.Predictor(each, device="cpu").predict(photo)
        for each in (float_bundle, other_bundle)
    }
    best = {version: [each.index for each in result.predictions] for version, result in results.items()}
    assert len(set(map(tuple, best.values()))) == 2
    return best


@pytest.fixture
def answering(photo, best_classes):
    def ask(server, path="/predict"):
        """Returns the version that the answer names, having checked that the answer is that version's."""
        response = server.request(path, photo)
        assert response.status == 200, response.text
        version = response.headers["X-Model-Version"]
        assert [each["index"] for each in response.json["predictions"]] == best_classes[version]
        return version

    return ask


def point(link, bundle):
    link.with_name("next").symlink_to(bundle)
    link.with_name("next").replace(link)
    return link


def with_flipped_byte(bundle):
    content = bytearray((bundle / "float.onnx").read_bytes())
    content[-99] ^= 1
    (bundle / "float.onnx").write_bytes(content)
    return bundle


def test_swaps_under_load_fail_no_request_and_each_answer_is_its_versions(
    float_bundle, other_bundle, own_bundle, answering, tmp_path
):
    link, damaged, done = point(tmp_path / "current", float_bundle), with_flipped_byte(own_bundle), threading.Event()

    def client(server):
        seen = set()
        while not done.is_set():
            seen.add(answering(server))
        return seen

    with serving(link) as server, ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(client, server) for _ in range(8)]
        try:
            for bundle in (other_bundle, float_bundle) * 3:
                point(link, bundle)
                assert server.request(LOAD, b"").json["version"] == version_of(bundle)
                point(link, damaged)
                refused = server.request(LOAD, b"")
                assert refused.status == 400
                assert f"stays at version {version_of(bundle)}" in refused.json["error"]
                assert answering(server) == version_of(bundle)
        finally:
            done.set()
        assert set().union(*(each.result() for each in clients)) == {version_of(float_bundle), version_of(other_bundle)}
        assert "does not match its hash" in server.request("/models").json[0]["load_error"]
        assert server.metric('deploykit_loads_total{model="model",outcome="failed"}') == 6
        assert server.request("/metrics").text.count("\ndeploykit_model_info") == 1
        assert server.request("/health/ready").status == 200


def test_an_old_version_is_freed_once_its_last_request_ends(float_bundle):
    def open_cascade(path):
        return Cascade.open(Bundle.open(path), "auto", "cpu", "cpu", "auto", deploykit.Limits())

    async def run():
        slot = Service({"model": float_bundle}, open_cascade, ServerSettings()).slot()
        with slot.hold(RequestRecord("in flight")) as old:
            assert await slot.reload() is None
            assert (await old.outputs(leaves(1)))[0]["logits"].shape == (1, 10)
            engine = weakref.ref(old.cascade.engine)
        del old
        await asyncio.to_thread(eventually, lambda: engine() is None)
        slot.close()

    asyncio.run(run())


def test_a_bundle_that_fails_its_self_check_is_not_swapped_in(float_bundle, other_bundle, own_bundle, answering):
    with serving(own_bundle) as server:
        shutil.copy(other_bundle / "float.onnx", own_bundle)  # whole, but not what the probes were made with
        manifest = json.loads((own_bundle / "manifest.json").read_text())
        manifest["files"]["float.onnx"] = json.loads((other_bundle / "manifest.json").read_text())["files"][
            "float.onnx"
        ]
        manifest["graphs"] = {"float": manifest["graphs"]["float"]}
        (own_bundle / "manifest.json").write_text(json.dumps(manifest))
        assert "gives wrong answers" in server.request(LOAD, b"").json["error"]
        assert answering(server) == version_of(float_bundle)


def test_sighup_loads_what_pack_put_in_place(own_bundle, other_bundle, photo):
    with serving(own_bundle) as server:
        version = deploykit.pack(other_bundle, own_bundle).version
        assert server.request("/predict", photo).headers["X-Model-Version"] != version
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: server.request("/predict", photo).headers["X-Model-Version"] == version)


def test_watch_waits_out_a_copy_that_is_half_done(float_bundle, own_bundle, other_bundle, answering):
    with serving(own_bundle, "--watch", prelude=QUICK_WATCH) as server:
        shutil.copy(other_bundle / "manifest.json", own_bundle)
        eventually(lambda: server.request("/models").json[0]["load_error"])
        assert answering(server) == version_of(float_bundle)
        shutil.copytree(other_bundle, own_bundle, dirs_exist_ok=True)
        eventually(lambda: answering(server) == version_of(other_bundle))
        assert server.request("/models").json[0]["load_error"] is None


def test_several_bundles_are_served_by_name_and_a_load_takes_no_path(float_bundle, other_bundle, answering):
    need("tritonclient", "dev")
    import tritonclient.http as triton

    with serving(f"cats={float_bundle}", "-b", other_bundle) as server:
        assert answering(server) == answering(server, "/models/cats/predict") == version_of(float_bundle)
        assert answering(server, "/models/other/predict") == version_of(other_bundle)
        assert (
            server.metric(
                f'deploykit_answers_total{{model="cats",variant="full",version="{version_of(float_bundle)}"}}'
            )
            == 2
        )
        client = triton.InferenceServerClient(f"127.0.0.1:{server.port}")
        client.load_model("other")
        assert client.get_model_metadata("other_network")["properties"]["bundle_version"] == version_of(other_bundle)
        with pytest.raises(triton.InferenceServerException, match="takes no parameters"):
            client.load_model("cats", config=json.dumps({"path": str(other_bundle)}))
        for name in ("model", "..", str(other_bundle).replace("/", "%2F")):
            assert server.request(f"/v2/repository/models/{name}/load", b"").status == 404


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-b", "a/bundle", "-b", "b/bundle"], "The name bundle clashes"),
        (["-b", "a=x", "-b", "a_network=y"], "The name a_network clashes"),
        (["-b", "a", "-b", "b", "--name", "c"], "--name is for one bundle"),
        (["-b", "a", "-b", "my bundle"], "write -b NAME=my bundle"),
    ],
)
def test_names_that_cannot_be_routed_are_refused(cli, flags, cause):
    run = cli("serve", *flags)
    assert run.status == 2
    assert cause in run.err


@pytest.mark.parametrize("format", ["text", "json"])
def test_each_request_has_one_line_in_which_a_file_name_stays_text(float_bundle, photo, format):
    name = "a\u2028b status=500 \x1b[31m\u202e.jpg"
    body, kind = encode_multipart_formdata([("files", (name, photo)), ("files", ("empty.jpg", b""))])
    with serving(float_bundle, "--log-format", format, "--token", "sesame") as server:
        headers = {"Content-Type": kind, "X-Request-ID": "mine-1", "Authorization": "Bearer sesame"}
        assert server.request("/predict", body, headers).headers["X-Request-ID"] == "mine-1"
        line = server.logged("mine-1")
        made_up = server.request("/no%0Awhere", headers={"X-Request-ID": 'a "b"'}).headers["X-Request-ID"]
        refused = server.logged(made_up)
    assert line.isascii()
    assert line[:-1].isprintable()
    assert "sesame" not in line
    assert json.dumps(name) in line
    assert json.dumps("/no\nwhere") in refused
    if format == "json":
        expected = {
            "status": 200,
            "model": "model",
            "version": version_of(float_bundle),
            "error": "empty.jpg: is empty",
        }
        assert expected.items() <= json.loads(line).items()
        assert json.loads(refused)["status"] == 401
    else:
        assert f" model=model version={version_of(float_bundle)} count=2 " in line


def test_a_log_that_nobody_reads_holds_up_no_request(float_bundle):
    with serving(
        float_bundle, prelude="import deploykit.runtime.serving.request_log as own; own._MAX_WAITING_LINES = 5; "
    ) as server:
        for _ in range(250):  # a pipe holds 64 KB
            assert server.request(f"/{'x' * 300}").status == 404
        assert server.metric("deploykit_dropped_log_lines_total") > 0


def test_a_server_that_gets_sighup_as_it_starts_comes_up_and_clears_a_killed_ones_uploads(float_bundle):
    prelude = """
import os, signal, deploykit.cli.process as process
os.mkdir(os.environ["TMPDIR"] + "/deploykit-upload-abc")
set_up = process.set_up_process
process.set_up_process = lambda: (os.kill(os.getpid(), signal.SIGHUP), set_up())
"""
    with serving(float_bundle, prelude=prelude) as server:
        eventually(lambda: server.metric('deploykit_loads_total{model="model",outcome="loaded"}') == 1)
        assert not list(server.temporary.iterdir())

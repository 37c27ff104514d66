import gzip
import hashlib
import io
import subprocess
import sys
import tarfile
import threading
import time
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import torch

from deploykit import ModelError, UsageError
from deploykit.compiler.checkpoints import downloading
from deploykit.compiler.checkpoints.fetching import storable
from deploykit.compiler.checkpoints.reading import read_checkpoint


def saved(value):
    buffer = io.BytesIO()
    torch.save({"w": torch.full((2000,), value)}, buffer)
    return buffer.getvalue()


ONE, TWO = saved(1.0), saved(2.0)


def archive(kind, members):
    buffer = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(buffer, "w") as file:
            for name, data in members.items():
                file.writestr(name, data)
    else:
        with tarfile.open(fileobj=buffer, mode=f"w:{kind.removeprefix('tar')}") as file:
            for name, data in members.items():
                info = tarfile.TarInfo(name)
                info.size = len(data)
                file.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


class Handler(BaseHTTPRequestHandler):
    """Plays the server's `script`, one act for each request, and then serves `body` whole."""

    def do_GET(self):
        server = self.server
        server.requests += 1
        act = server.script.pop(0) if server.script else "whole"
        if isinstance(act, int):
            self.send_error(act)
            return
        if isinstance(act, dict):
            self.send_response(429)
            self.send_header("Retry-After", act["Retry-After"])
            self.end_headers()
            return
        time.sleep(2 if act == "slow" else 0)
        self.send_response(200)
        if act == "gzip":
            self.send_header("Content-Encoding", "gzip")
        if act != "cut, no length":
            self.send_header("Content-Length", str(len(server.body)))
        self.end_headers()
        self.wfile.write(server.body[:1000] if act.startswith("cut") else server.body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("DEPLOYKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(downloading, "RETRY_DELAYS_SECONDS", (0, 0, 0))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.body, running.script, running.requests = ONE, [], 0
        running.url = f"http://127.0.0.1:{running.server_port}/a.pth"
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield running
        running.shutdown()


def value_at(address):
    return read_checkpoint(address).tensors["w"][0].item()


def stored(tmp_path):
    return [path for path in tmp_path.rglob("*") if path.is_file() and path.suffix != ".lock"]


@pytest.mark.parametrize("name", [None, "sha256", "md5"])
def test_a_download_is_cached(server, name):
    address = server.url + (f"#{name}={hashlib.new(name, ONE).hexdigest().upper()}" if name else "")
    assert (value_at(address), value_at(address), server.requests) == (1, 1, 1)


def test_a_wrong_hash_is_refused_and_nothing_is_kept(server, tmp_path):
    with pytest.raises(ModelError, match=f"has the md5 {hashlib.md5(ONE).hexdigest()}, not 0+"):
        value_at(f"{server.url}#md5={'0' * 32}")
    assert stored(tmp_path) == []


def test_a_cached_file_that_no_longer_matches_is_fetched_again(server, tmp_path):
    address = f"{server.url}#sha256={hashlib.sha256(ONE).hexdigest()}"
    value_at(address)
    stored(tmp_path)[0].write_bytes(TWO)
    assert (value_at(address), server.requests) == (1, 2)


def test_passing_faults_are_retried(server):
    server.script = [503, "cut", 429]
    assert (value_at(server.url), server.requests) == (1, 4)


@pytest.mark.parametrize(("script", "requests"), [(["cut"] * 9, 4), ([500] * 9, 4), ([404], 1)])
def test_retries_are_bounded_and_leave_no_partial_file(server, tmp_path, script, requests):
    server.script = script
    with pytest.raises(ModelError, match=f"Cannot download .* on attempt {requests}"):
        value_at(server.url)
    assert (server.requests, stored(tmp_path)) == (requests, [])


def test_a_cut_that_the_server_hides_is_not_cached(server):
    server.script = ["cut, no length"]
    with pytest.raises(ModelError, match="damaged"):
        value_at(server.url)
    assert value_at(server.url) == 1


def test_credentials_stay_out_of_the_name(server):
    assert read_checkpoint(server.url.replace("//", "//me:secret@") + "?token=secret").name == server.url


def test_a_signed_url_may_be_longer_than_any_path(server):
    assert value_at(f"{server.url}?token={'x' * 5000}#md5={hashlib.md5(ONE).hexdigest()}") == 1


def test_many_processes_download_once(server):
    server.script = ["slow"]
    script = "import sys; from deploykit.compiler.checkpoints.fetching import Address, fetch\n"
    script += "print(fetch(Address.parse(sys.argv[1])).stat().st_size)"
    racers = [subprocess.Popen([sys.executable, "-c", script, server.url], stdout=subprocess.PIPE) for _ in range(3)]
    assert [int(racer.communicate(timeout=120)[0]) for racer in racers] == [len(ONE)] * 3
    assert server.requests == 1


@pytest.mark.parametrize("kind", ["zip", "tar", "targz"])
def test_a_checkpoint_is_taken_from_an_archive(server, kind):
    server.body = archive(kind, {"README": b"words", "run/one.pth": ONE})
    assert value_at(server.url) == 1
    server.body = archive(kind, {"./one.pth": ONE, "run/two.pth": TWO})
    assert value_at(f"{server.url}?2#member=run/two.pth&md5={hashlib.md5(server.body).hexdigest()}") == 2
    with pytest.raises(UsageError, match=r"2 checkpoints among one.pth, run/two.pth; name one with #member="):
        value_at(f"{server.url}?2")


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_a_members_name_never_becomes_a_path(server, tmp_path, kind):
    for number, name in enumerate(["../../out.pth", str(tmp_path / "out.pth")]):
        server.body = archive(kind, {name: ONE})
        assert value_at(f"{server.url}?{number}") == 1
    assert {path.parent for path in stored(tmp_path)} == {tmp_path / "cache/downloads"}


@pytest.mark.parametrize(
    ("address", "message"), [("a.pth#sha1=00", "not #sha1="), ("a.pth#md5=xyz", "not a md5"), ("s3://a/b", "only http")]
)
def test_a_wrong_address_is_refused(address, message):
    with pytest.raises(UsageError, match=message):
        value_at(address)


def test_a_server_that_asks_for_a_wait_gets_it_up_to_a_limit(server, monkeypatch):
    monkeypatch.setattr(downloading, "time", SimpleNamespace(sleep=(waits := []).append))
    server.script = [{"Retry-After": "40"}, {"Retry-After": "soon"}]
    assert value_at(server.url) == 1
    assert waits == [40, 0]
    server.script = [{"Retry-After": "3600"}]
    with pytest.raises(ModelError, match="asks to wait 3600 s"):
        value_at(f"{server.url}?again")


@pytest.mark.parametrize("hashed", ["as sent", "the content", "nothing"])
def test_a_download_under_content_encoding_passes_either_right_hash(server, hashed):
    server.body, server.script = gzip.compress(ONE), ["gzip"]
    digests = {"as sent": hashlib.sha256(server.body), "the content": hashlib.sha256(ONE)}
    address = server.url + (f"#sha256={digests[hashed].hexdigest()}" if hashed in digests else "")
    assert (value_at(address), value_at(address), server.requests) == (1, 1, 1)


def test_a_path_from_the_home_folder_is_stored_so_that_it_is_found_again(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a.pth").write_bytes(ONE)
    assert value_at("~/a.pth") == value_at(storable("~/a.pth")) == 1

"""No password or token reaches a file or a message."""

import functools
import threading
import traceback
import zipfile
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest
import torch

import deploykit
from deploykit.redaction import without_secrets
from tests.support import tiny_model


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://bob:SECRET@host:8/w.pt?token=SECRET#member=a", "https://host:8/w.pt#member=a"),
        ("Cannot read 'https://SECRET@host/w.pt?a=1&sig=SE.CR,ET'.", "Cannot read 'https://host/w.pt'."),
        ("http://bob:SE/CR@ET@host/w.pt is wrong", "http://host/w.pt is wrong"),
        ("http://host:8000/a@b.pt, is it?", "http://host:8000/a@b.pt, is it?"),
    ],
)
def test_a_url_loses_its_secrets_and_nothing_else(text, expected):
    assert without_secrets(text) == expected


def test_a_token_among_a_models_arguments_is_left_out():
    assert without_secrets({"model_args": {"token": "SECRET", "class_token": True}}) == {
        "model_args": {"class_token": True}
    }


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


def test_a_run_from_a_private_url_stores_no_secret_and_still_resumes_and_exports(cli, photos):
    Path("www").mkdir()
    torch.save(tiny_model().state_dict(), "www/w.pt")
    with HTTPServer(("127.0.0.1", 0), functools.partial(Quiet, directory="www")) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://bob:SECRET@127.0.0.1:{server.server_port}/w.pt?token=SECRET"
        settings = f"model: tests.support:tiny_model\nquant: pact\ndata: {photos}\nval: null\n"
        runs = []
        for token, arguments in (("1", ()), ("2", ("--resume",))):
            Path("r.yaml").write_text(f"{settings}checkpoint: {url}{token}\ntrain: {{steps: 1}}")
            runs.append(cli("train", "r.yaml", *arguments))
        with pytest.raises(deploykit.ModelError) as missing:
            deploykit.export(tiny_model(), checkpoint=url.replace("w.pt", "none.pt"))
        server.shutdown()
    runs += [cli("inspect", "runs/r/best.pt"), cli("recipes", "validate", "--show", "r.yaml")]
    runs.append(cli("export", "tests.support:tiny_model", "--checkpoint", "runs/r/best.pt"))
    assert [run.status for run in runs] == [0] * 5
    assert "SECRET" not in repr(runs) + "".join(traceback.format_exception(missing.value, limit=0))
    for file in Path("runs/r").glob("*.pt"):
        with zipfile.ZipFile(file) as archive:
            assert not any(b"SECRET" in archive.read(name) for name in archive.namelist())

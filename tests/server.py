"""Starts the real server, and talks to it."""

import http.client
import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

# The real command, which also says at its end whether it needed torch.
SERVE = (
    "import sys, atexit; atexit.register(lambda: print('torch' in sys.modules)); from deploykit.cli import main; main()"
)


class Server:
    def __init__(self, process, port, temporary):
        self.process, self.port, self.temporary = process, port, temporary

    def logged(self, request_id):
        """Reads the request log up to the line of one request."""
        return next(line for line in self.process.stdout if request_id in line)

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)

    def request(self, path, body=None, headers=None):
        connection = self.connect()
        connection.request("GET" if body is None else "POST", path, body, headers or {})
        return self.answer(connection)

    def begin(self, body, sent):
        """Sends only the start of an upload."""
        connection = self.connect()
        connection.putrequest("POST", "/predict")
        connection.putheader("Content-Length", len(body))
        connection.endheaders(body[:sent])
        return connection

    @staticmethod
    def answer(connection):
        response = connection.getresponse()
        text = response.read().decode()
        connection.close()
        is_json = response.headers["Content-Type"] == "application/json"
        return SimpleNamespace(
            status=response.status, headers=response.headers, text=text, json=is_json and json.loads(text)
        )

    def metric(self, name):
        return float(re.search(rf"^{re.escape(name)} (.*)$", self.request("/metrics").text, re.MULTILINE)[1])


@contextmanager
def serving(bundle, *flags, prelude="", **environment):
    """`prelude` is Python that runs in the server first."""
    command = [sys.executable, "-c", prelude + SERVE, "serve", "-b", bundle, "--port", 0, "--device", "cpu", *flags]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with (
        TemporaryDirectory() as temporary,
        subprocess.Popen(
            [*map(str, command)], env=os.environ | {"TMPDIR": temporary, **environment}, **pipes
        ) as process,
    ):
        try:
            said = ""
            while not (listening := re.search(r"http://127\.0\.0\.1:(\d+)", said)):
                said += (line := process.stderr.readline())
                assert line, said
            yield Server(process, int(listening[1]), Path(temporary))
        finally:
            process.kill()

"""One line on stdout for each request. A client's text is quoted and escaped, so it cannot forge a line or a field."""

import json
import os
import re
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from queue import Full, Queue

from starlette.types import Scope

from deploykit.errors import shortened
from deploykit.results import Result
from deploykit.runtime.serving.settings import LogFormat

_STDOUT = 1
_MAX_WAITING_LINES = 10_000
_MAX_NAMES = 10
_LONGEST_TEXT = 300
_CLIENTS_ID = re.compile(rb"[\w.:-]{1,128}")
_PLAIN_WORD = re.compile(r"[\w./:+-]+", re.ASCII)


@dataclass
class RequestRecord:
    """What the log and the response's headers say of one request. The routes fill it in."""

    id: str
    model: str | None = None
    version: str | None = None
    inputs: list[str] = field(default_factory=list)
    answers: list[dict[str, object]] = field(default_factory=list)
    error: str | None = None

    def note(self, result: Result) -> None:
        """Keeps an answer for the log, without its vector, mask or map, and with its first boxes or values alone."""
        name, predictions = shortened(result.input, _LONGEST_TEXT), result.predictions[:_MAX_NAMES]
        values = result.values[:_MAX_NAMES] if isinstance(result.values, tuple) else None
        brief = replace(result, input=name, predictions=predictions, values=values, embedding=None, extras=None)
        self.answers.append(brief.to_dict())

    def headers(self) -> list[tuple[bytes, bytes]]:
        values = {b"x-request-id": self.id, b"x-model-name": self.model, b"x-model-version": self.version}
        return [(name, value.encode()) for name, value in values.items() if value]


def record_of(scope: Scope) -> RequestRecord:
    """Returns the request's one record. Its id is the client's `X-Request-ID` if that is a plain word, or else new."""
    if "deploykit.record" not in scope:
        given = dict(scope["headers"]).get(b"x-request-id", b"")
        scope["deploykit.record"] = RequestRecord(given.decode() if _CLIENTS_ID.fullmatch(given) else uuid.uuid4().hex)
    record: RequestRecord = scope["deploykit.record"]
    return record


class RequestLog:
    """Writes on a thread of its own. If the reader stalls, lines are dropped and counted, and no request waits."""

    def __init__(self, format: LogFormat, count_dropped: Callable[[], None]) -> None:
        self._format = format
        self._count_dropped = count_dropped
        self._waiting: Queue[bytes | None] = Queue(_MAX_WAITING_LINES)
        self._writer = threading.Thread(target=self._write_lines, daemon=True)
        self._writer.start()

    def write(self, scope: Scope, status: int, seconds: float) -> None:
        if self._format == "none":
            return
        record = record_of(scope)
        fields = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "id": record.id,
            "method": scope["method"],
            "path": shortened(scope["path"], _LONGEST_TEXT),
            "status": status,
            "ms": round(1000 * seconds, 1),
            "model": record.model,
            "version": record.version,
            "count": len(record.inputs) or None,
            "inputs": [shortened(name, _LONGEST_TEXT) for name in record.inputs[:_MAX_NAMES]] or None,
            "answers": record.answers or None,
            "error": record.error and shortened(record.error, _LONGEST_TEXT),
        }
        fields = {name: value for name, value in fields.items() if value is not None}
        if self._format == "json":
            line = json.dumps(fields)
        else:
            line = " ".join(f"{name}={_as_text(value)}" for name, value in fields.items())
        try:
            self._waiting.put_nowait(f"{line}\n".encode())
        except Full:
            self._count_dropped()

    def close(self) -> None:
        """Gives the lines that are waiting a second to be read."""
        with suppress(Full):
            self._waiting.put(None, timeout=1)
            self._writer.join(timeout=1)

    def _write_lines(self) -> None:
        while line := self._waiting.get():
            try:
                while line:  # not through `sys.stdout`, whose lock a stalled write would hold at exit
                    line = line[os.write(_STDOUT, line) :]
            except OSError:
                self._count_dropped()


def _as_text(value: object) -> str:
    if isinstance(value, str) and _PLAIN_WORD.fullmatch(value):
        return value
    return json.dumps(value, separators=(",", ":"))

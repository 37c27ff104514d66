"""Receives a body or multipart files as they stream in. A client's file name is only ever a label."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, TypeVar

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import ClientDisconnect, Request

from deploykit.core.filetypes import HEADER_BYTES, image_format, video_format
from deploykit.media.jpeg import is_jpeg_stream
from deploykit.media.source import NamedBytes
from deploykit.serving.settings import RefusedError, ServerSettings

T = TypeVar("T")

BODY_NAME = "<body>"
_IN_MEMORY_BYTES = 2**20


class Upload:
    """One uploaded file. It is held in memory while small, then in a temporary file that `cleanup` removes."""

    def __init__(self, name: str, cleanup: ExitStack) -> None:
        self.name = name
        self._cleanup = cleanup
        self._held = bytearray()
        self._file: IO[bytes] | None = None
        self._is_slow: bool | None = None

    def write(self, data: bytes) -> None:
        if self._file:
            self._file.write(data)
            return
        self._held += data
        if len(self._held) > _IN_MEMORY_BYTES:
            # In a folder of its own, because Windows cannot open a NamedTemporaryFile a second time.
            folder = self._cleanup.enter_context(TemporaryDirectory(prefix="deploykit-", ignore_cleanup_errors=True))
            self._file = self._cleanup.enter_context(Path(folder, "upload").open("wb"))  # noqa: SIM115
            self._file.write(self._held)
            self._is_slow = self.is_slow  # decided now, while the first bytes are still in memory
            self._held.clear()

    @property
    def is_slow(self) -> bool:
        """Whether it may be a video. Anything small that looks like none is refused quickly."""
        if self._is_slow is not None:
            return self._is_slow
        header = bytes(self._held[:HEADER_BYTES])
        if image_format(header):
            return is_jpeg_stream(bytes(self._held))
        return video_format(header) is not None or self._file is not None

    @property
    def source(self) -> Path | bytes:
        if not self._file:
            return NamedBytes.of(bytes(self._held), self.name)
        self._file.flush()
        return Path(self._file.name)


async def chunks(request: Request, limit: int, settings: ServerSettings) -> AsyncIterator[bytes]:
    """Yields the body as it arrives, and refuses one that is compressed, too slow or over `limit` bytes."""
    too_large = RefusedError(413, f"The request is over the limit of {limit:,} bytes.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    encoding = request.headers.get("content-encoding", "identity")
    if encoding != "identity":
        raise RefusedError(415, f"A request in {encoding} is not read; send it without compression.")
    stream = request.stream()
    received = 0
    start = time.monotonic()
    while True:
        behind_seconds = max(0, time.monotonic() - start - received / settings.least_bytes_a_second)
        try:
            async with asyncio.timeout(settings.stall_seconds - behind_seconds):
                chunk = await anext(stream, None)
        except TimeoutError:
            raise RefusedError(
                408,
                f"Nothing came for {settings.stall_seconds:g} seconds, "
                f"or less than {settings.least_bytes_a_second:,g} bytes a second.",
            ) from None
        except ClientDisconnect:
            raise RefusedError(400, "The client left before its upload ended.") from None
        if chunk is None:
            return
        received += len(chunk)
        if received > limit:
            raise too_large
        yield chunk


async def while_connected(request: Request, work: Awaitable[T]) -> T:
    """Cancels the work if the client leaves. The body must have been read, so that no other message can come."""
    working = asyncio.ensure_future(work)
    leaving = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise RefusedError(400, "The client left before its answer was ready.")
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


def boundary_of(request: Request) -> bytes | None:
    """Returns the boundary between the parts of a multipart request, or None for any other request."""
    kind, options = parse_options_header(request.headers.get("content-type"))
    if kind.lower() != b"multipart/form-data":
        return None
    if not options.get(b"boundary"):
        raise RefusedError(400, "The multipart request has no boundary in its Content-Type.")
    return options[b"boundary"]


async def read_parts(body: AsyncIterator[bytes], boundary: bytes, begin: Callable[[str], Upload]) -> None:
    """Writes each file of a multipart body to the upload that `begin` returns for its name. Skips other fields."""
    parts = _PartReceiver(begin)
    try:
        parser = MultipartParser(
            boundary,
            {
                "on_header_field": parts.on_header_field,
                "on_header_value": parts.on_header_value,
                "on_header_end": parts.on_header_end,
                "on_headers_finished": parts.on_headers_finished,
                "on_part_data": parts.on_part_data,
                "on_end": parts.on_end,
            },
        )
        async for chunk in body:
            parser.write(chunk)
    except FormParserError as error:
        raise RefusedError(400, f"The multipart request is malformed: {error}.") from error
    if not parts.ended:
        raise RefusedError(400, "The multipart request ends before its last boundary.")


class _PartReceiver:
    """The callbacks of the multipart parser, which may deliver a header or a file in several pieces."""

    def __init__(self, begin: Callable[[str], Upload]) -> None:
        self.ended = False
        self._begin = begin
        self._header_name = bytearray()
        self._header_value = bytearray()
        self._headers: dict[bytes, bytes] = {}
        self._upload: Upload | None = None

    def on_header_field(self, data: bytes, start: int, stop: int) -> None:
        self._header_name += data[start:stop]

    def on_header_value(self, data: bytes, start: int, stop: int) -> None:
        self._header_value += data[start:stop]

    def on_header_end(self) -> None:
        self._headers[bytes(self._header_name).lower()] = bytes(self._header_value)
        self._header_name.clear()
        self._header_value.clear()

    def on_headers_finished(self) -> None:
        _, options = parse_options_header(self._headers.get(b"content-disposition"))
        self._headers.clear()
        if b"filename" in options:
            self._upload = self._begin(options[b"filename"].decode(errors="replace"))
        else:
            self._upload = None

    def on_part_data(self, data: bytes, start: int, stop: int) -> None:
        if self._upload:
            self._upload.write(data[start:stop])

    def on_end(self) -> None:
        self.ended = True

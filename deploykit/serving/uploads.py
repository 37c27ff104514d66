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
    """In memory while it is small, and then in a temporary file that goes when `cleanup` closes."""

    def __init__(self, name: str, cleanup: ExitStack) -> None:
        self.name, self._cleanup = name, cleanup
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
            self._is_slow = self.is_slow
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
    too_large = RefusedError(413, f"The request is over the limit of {limit:,} bytes.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
        raise RefusedError(415, f"A request in {encoding} is not read; send it without compression.")
    stream, received, start = request.stream(), 0, time.monotonic()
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
        if (received := received + len(chunk)) > limit:
            raise too_large
        yield chunk


async def while_connected(request: Request, work: Awaitable[T]) -> T:
    """Cancels the work if the client leaves. The body must have been read, so that no other message can come."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise RefusedError(400, "The client left before its answer was ready.")
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


def boundary_of(request: Request) -> bytes | None:
    kind, options = parse_options_header(request.headers.get("content-type"))
    if kind.lower() != b"multipart/form-data":
        return None
    if not options.get(b"boundary"):
        raise RefusedError(400, "The multipart request has no boundary in its Content-Type.")
    return options[b"boundary"]


async def read_parts(body: AsyncIterator[bytes], boundary: bytes, begin: Callable[[str], Upload]) -> None:
    """Calls `begin` with the name of each file. A field that is not a file is passed over."""
    header, field, headers = bytearray(), bytearray(), dict[bytes, bytes]()
    current: Upload | None = None
    ended = False

    def end_header() -> None:
        headers[bytes(field).lower()] = bytes(header)
        field.clear()
        header.clear()

    def start_part() -> None:
        nonlocal current
        name = parse_options_header(headers.get(b"content-disposition"))[1].get(b"filename")
        current = None if name is None else begin(name.decode(errors="replace"))
        headers.clear()

    def end() -> None:
        nonlocal ended
        ended = True

    try:
        parser = MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, stop: field.extend(data[start:stop]),
                "on_header_value": lambda data, start, stop: header.extend(data[start:stop]),
                "on_header_end": end_header,
                "on_headers_finished": start_part,
                "on_part_data": lambda data, start, stop: current.write(data[start:stop]) if current else None,
                "on_end": end,
            },
        )
        async for chunk in body:
            parser.write(chunk)
    except FormParserError as error:
        raise RefusedError(400, f"The multipart request is malformed: {error}.") from error
    if not ended:
        raise RefusedError(400, "The multipart request ends before its last boundary.")

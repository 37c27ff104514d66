"""Receives a body or multipart files as they stream in. A client's file name is only ever a label."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import ExitStack
from pathlib import Path
from tempfile import gettempdir, mkdtemp
from typing import IO, Any, TypeVar

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import ClientDisconnect, Request

from deploykit.common.core.filetypes import HEADER_BYTES, image_format, video_format
from deploykit.common.host.scratch import held, remove_abandoned
from deploykit.errors import did_you_mean
from deploykit.runtime.media.jpeg import is_jpeg_stream
from deploykit.runtime.media.source import NamedBytes
from deploykit.runtime.serving.settings import RefusedError, ServerSettings

T = TypeVar("T")

_IN_MEMORY_BYTES = 2**20
_FOLDER_PREFIX = "deploykit-upload-"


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
            folder = self._cleanup.enter_context(held(lambda: Path(mkdtemp(prefix=_FOLDER_PREFIX))))
            self._file = self._cleanup.enter_context((folder / "upload").open("wb"))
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


def remove_abandoned_uploads() -> None:
    """Removes what a server that was killed has left."""
    remove_abandoned(Path(gettempdir()), _FOLDER_PREFIX)


def check_query(request: Request, known: Collection[str] = ()) -> None:
    """Refuses a parameter in the URL that would have no effect: one that is unknown, or is given again."""
    for name in request.query_params:
        if name not in known:
            takes = f"takes {', '.join(known)}" if known else "takes none in its URL"
            raise RefusedError(422, f"There is no parameter {name!r}{did_you_mean(name, known)}; this route {takes}.")
        if len(request.query_params.getlist(name)) > 1:
            raise RefusedError(422, f"The parameter {name} is given more than once; give it once.")


async def read_body(request: Request, limit: int, settings: ServerSettings) -> bytes:
    return b"".join([chunk async for chunk in chunks(request, limit, settings)])


async def chunks(request: Request, limit: int, settings: ServerSettings) -> AsyncIterator[bytes]:
    """Yields the body as it arrives, and refuses one that is compressed, too slow, or over `limit` or the budget."""
    too_large = RefusedError(413, f"The request is over the limit of {limit:,} bytes.")
    declared = int(request.headers.get("content-length", 0))
    if declared > limit:
        raise too_large
    encoding = request.headers.get("content-encoding", "identity")
    if encoding != "identity":
        raise RefusedError(415, f"A request in {encoding} is not read; send it without compression.")
    stream = request.stream()
    received = 0
    deadline = time.monotonic() + settings.stall_seconds
    while True:
        try:
            async with asyncio.timeout(deadline - time.monotonic()):
                chunk = await anext(stream, None)
        except TimeoutError:
            raise RefusedError(
                408,
                f"Nothing came for {settings.stall_seconds:g} seconds, "
                f"or less than {settings.min_bytes_a_second:,g} bytes a second.",
            ) from None
        except ClientDisconnect:
            raise RefusedError(400, "The client left before its upload ended.") from None
        if chunk is None:
            return
        received += len(chunk)
        # A quick start earns no time for later, or a large upload could hold its bytes for hours by trickling.
        deadline = min(deadline + len(chunk) / settings.min_bytes_a_second, time.monotonic() + settings.stall_seconds)
        if received > limit:
            raise too_large
        request.state.allowance.take(len(chunk), max(0, declared - received))  # a header alone reserves nothing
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


async def read_parts(
    body: AsyncIterator[bytes], boundary: bytes, begin: Callable[[str], Upload], parameters: Collection[str]
) -> None:
    """Writes each file of a multipart body to the upload that `begin` returns for its name.

    It skips a form's other fields, but refuses one that has the name of one of the URL's `parameters`.
    """
    header_name, header_value = bytearray(), bytearray()  # the parser may deliver each in several pieces
    headers: dict[bytes, bytes] = {}
    upload: Upload | None = None
    ended = False

    def on_header_end() -> None:
        headers[bytes(header_name).lower()] = bytes(header_value)
        header_name.clear()
        header_value.clear()

    def on_headers_finished() -> None:
        nonlocal upload
        _, options = parse_options_header(headers.get(b"content-disposition"))
        headers.clear()
        upload = None
        if b"filename" in options:
            upload = begin(options[b"filename"].decode(errors="replace"))
        elif (field := options.get(b"name", b"").decode(errors="replace")) in parameters:
            raise RefusedError(422, f"{field} is not read from the form; put it in the URL, as ?{field}=VALUE.")

    def on_part_data(data: bytes, start: int, stop: int) -> None:
        if upload:
            upload.write(data[start:stop])

    def on_end() -> None:
        nonlocal ended
        ended = True

    callbacks: Any = {
        "on_header_field": lambda data, start, stop: header_name.extend(data[start:stop]),
        "on_header_value": lambda data, start, stop: header_value.extend(data[start:stop]),
        "on_header_end": on_header_end,
        "on_headers_finished": on_headers_finished,
        "on_part_data": on_part_data,
        "on_end": on_end,
    }
    try:
        parser = MultipartParser(boundary, callbacks)
        async for chunk in body:
            parser.write(chunk)
    except FormParserError as error:
        raise RefusedError(400, f"The multipart request is malformed: {error}.") from error
    if not ended:
        raise RefusedError(400, "The multipart request ends before its last boundary.")

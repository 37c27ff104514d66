"""Notices a video that was cut short, by the sizes that its container declares. FFmpeg would just end early."""

import math
import os
from typing import BinaryIO

from deploykit.common.core.filetypes import HEADER_BYTES, video_format
from deploykit.runtime.media.source import Encoded, MediaError, open_encoded

_MEDIA_BOXES = (b"moov", b"mdat", b"moof")  # cameras append data of their own, which only looks like a box
_SEGMENT = b"\x18\x53\x80\x67"
_MAX_PARTS = 1_000_000


def check_complete(source: Encoded) -> None:
    """Raises MediaError if a video's container declares more bytes than the file has."""
    with open_encoded(source) as file:
        size = declared = file.seek(0, os.SEEK_END)
        header = _read(file, 0, HEADER_BYTES)
        match video_format(header):
            case "mov":
                declared = _end_of_boxes(file, size)
            case "avi":
                declared = _end_of_riff(file)
            case "matroska":
                declared = _end_of_segment(header) or size
            case "mpeg":
                declared = _end_of_last_packet(file, size)
            case "mpegts":
                declared = _end_of_transport_stream(header, size)
    if declared > size:
        raise MediaError(f"is truncated: it ends after {size:,} bytes, and declares at least {declared:,}")


def _read(file: BinaryIO, at: int, count: int) -> bytes:
    file.seek(at)
    return file.read(count)


def _end_of_boxes(file: BinaryIO, size: int) -> int:
    """Returns where the last top-level box of an MP4 or QuickTime file says that it ends."""
    at = 0
    for _ in range(_MAX_PARTS):
        header = _read(file, at, 16)
        kind = header[4:8]
        length = int.from_bytes(header[:4])
        if header[:4] == b"\0\0\0\1":  # a 64-bit length follows the kind
            length = int.from_bytes(header[8:])
        if length < 8 or (at + length > size and kind not in _MEDIA_BOXES):
            break
        at += length
        if at >= size:
            break
    return at


def _end_of_riff(file: BinaryIO) -> int:
    """Returns where an AVI says that it ends.

    An AVI of over a gigabyte is several RIFF chunks. One that was written to a pipe has no size.
    """
    end = 0
    for _ in range(_MAX_PARTS):
        start = end + end % 2  # chunks start on even bytes
        header = _read(file, start, 8)
        if header[:4] != b"RIFF" or header[4:] == b"\xff" * 4:
            break
        end = start + 8 + int.from_bytes(header[4:], "little")
    return end


def _end_of_segment(header: bytes) -> int | None:
    """Returns where a Matroska file says that it ends, or None if it does not say."""
    found = header.find(_SEGMENT)
    at = found + len(_SEGMENT)
    if found < 0 or at >= len(header):
        return None
    # The length has one byte, and one more for each leading zero bit. Each of its bytes holds seven bits of the value.
    width = 9 - header[at].bit_length()
    all_ones = (1 << (7 * width)) - 1
    length = int.from_bytes(header[at : at + width]) & all_ones
    if length == all_ones:  # a live recording
        return None
    return at + width + length


def _end_of_transport_stream(header: bytes, size: int) -> int:
    """Returns the size rounded up to whole packets. A packet starts with a G, or with a four-byte time before it."""
    packet_bytes = 188 if header[:565:188] == b"GGGG" else 192
    return math.ceil(size / packet_bytes) * packet_bytes


def _end_of_last_packet(file: BinaryIO, size: int) -> int:
    """Returns where the last packet of an MPEG program stream says that it ends.

    Such a stream declares no total, so only a cut inside one of its packets shows.
    """
    tail = _read(file, max(0, size - 2**17), 2**17)
    at = max(tail.rfind(b"\0\0\x01\xe0"), 0)
    while tail[at : at + 3] == b"\0\0\x01" and tail[at + 3 : at + 4] > b"\xba":
        at += 6 + int.from_bytes(tail[at + 4 : at + 6])
    return size - len(tail) + at

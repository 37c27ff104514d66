"""Notices a video that was cut short, by the sizes that its container declares. FFmpeg would just end early."""

import os
from typing import BinaryIO

from deploykit.core.filetypes import HEADER_BYTES, video_format
from deploykit.media.source import MediaError

_MEDIA_BOXES = (b"moov", b"mdat", b"moof")  # cameras append data of their own, which only looks like a box
_SEGMENT = b"\x18\x53\x80\x67"
_MOST_PARTS = 1_000_000


def check_complete(file: BinaryIO) -> None:
    size = file.seek(0, os.SEEK_END)
    header = _read(file, 0, HEADER_BYTES)
    declared = size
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
            packet_bytes = 188 if header[:565:188] == b"GGGG" else 192
            declared = size + -size % packet_bytes
    if declared > size:
        raise MediaError(f"is truncated: it ends after {size:,} bytes, and declares at least {declared:,}")


def _read(file: BinaryIO, at: int, count: int) -> bytes:
    file.seek(at)
    return file.read(count)


def _end_of_boxes(file: BinaryIO, size: int) -> int:
    at = 0
    for _ in range(_MOST_PARTS):
        header = _read(file, at, 16)
        length = int.from_bytes(header[8:] if header[:4] == b"\0\0\0\1" else header[:4])
        if length < 8 or (at + length > size and header[4:8] not in _MEDIA_BOXES):
            break
        if (at := at + length) >= size:
            break
    return at


def _end_of_riff(file: BinaryIO) -> int:
    """An AVI of over a gigabyte is several RIFF chunks. One that was written to a pipe has no size."""
    at = 0
    for _ in range(_MOST_PARTS):
        header = _read(file, at + at % 2, 8)
        if header[:4] != b"RIFF" or header[4:] == b"\xff" * 4:
            break
        at += at % 2 + 8 + int.from_bytes(header[4:], "little")
    return at


def _end_of_segment(header: bytes) -> int | None:
    """None for a live recording, whose size is all ones."""
    at = header.find(_SEGMENT) + len(_SEGMENT)
    if not len(_SEGMENT) <= at < len(header):
        return None
    width = 9 - header[at].bit_length()
    ones = 2 ** (7 * width) - 1
    length = int.from_bytes(header[at : at + width]) & ones
    return None if length == ones else at + width + length


def _end_of_last_packet(file: BinaryIO, size: int) -> int:
    """A program stream declares no total. Only a cut inside one of its packets shows."""
    tail = _read(file, max(0, size - 2**17), 2**17)
    at = max(tail.rfind(b"\0\0\x01\xe0"), 0)
    while tail[at : at + 3] == b"\0\0\x01" and tail[at + 3 : at + 4] > b"\xba":
        at += 6 + int.from_bytes(tail[at + 4 : at + 6])
    return size - len(tail) + at

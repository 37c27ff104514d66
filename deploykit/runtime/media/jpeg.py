"""What is particular to JPEG: reading its header, telling a stream from a photo, and a flaw from a missing part."""

import struct
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import simplejpeg

from deploykit.runtime.media.source import MediaError

STREAM_SAMPLE_BYTES = 2**24
"""Enough of a file to hold a stream's first frames."""

_START, _END = b"\xff\xd8\xff", b"\xff\xd9"
_HEADER_BYTES = 2**17  # room for EXIF and a colour profile before the size
_PIXELS_IN_A_BYTE = 8 * 64  # Huffman coding spends at least one bit on each block of 8x8
_ARITHMETIC_CODING = (b"\xff\xc9", b"\xff\xca")
_MID_GREY = 128
_TRUNCATED = "is truncated: its data ends before its pixels do"

_SEGMENT = struct.Struct(">HH")  # the marker, and the length of what follows it
_FRAME = struct.Struct(">BHHB")  # bits of a sample, height, width, channels

_START_OF_SCAN = 0xFFDA
_HUFFMAN_FRAMES = (0xFFC0, 0xFFC1, 0xFFC2)
_EXIF_OR_XMP = 0xFFE1
_SKIPPED = frozenset([0xFFC4, 0xFFDB, 0xFFDD, 0xFFFE, 0xFFE0, *range(0xFFE2, 0xFFF0)])  # tables, comments and profiles

_EXIF = b"Exif\0\0"
_BYTE_ORDERS = {b"II*\0": "<", b"MM\0*": ">"}
_ORIENTATION_TAG = 0x0112
_SHORT = 3

SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)
"""The values of EXIF's orientation that swap height and width."""


class JpegHeader(NamedTuple):
    height: int
    width: int
    """This and `height` are those of the stored pixels."""
    orientation: int


def upright_size(data: bytes) -> tuple[int, int] | None:
    """Returns the height and width as a viewer shows them, or None unless it is an 8-bit JPEG in colour or grey."""
    header = read_header(data)
    if header is None:
        return None
    return (header.width, header.height) if header.orientation in SIDEWAYS_ORIENTATIONS else header[:2]


def read_header(data: bytes) -> JpegHeader | None:
    """Returns the stored size and the orientation, or None unless it is an 8-bit JPEG in colour or grey.

    It is ten times as fast as Pillow, which counts in front of a GPU or a small network.
    """
    with suppress(ValueError, struct.error):
        if data.startswith(_START):
            return _walk_segments(data)
    return None


def _walk_segments(data: bytes) -> JpegHeader:
    height = width = 0
    orientation = None
    at = 2  # past the marker that starts the image
    while True:
        marker, length = _SEGMENT.unpack_from(data, at)
        start, at = at + 4, at + 2 + length
        if marker in _SKIPPED:
            continue
        if marker == _START_OF_SCAN and height and width:
            return JpegHeader(height, width, orientation or 1)
        if marker in _HUFFMAN_FRAMES:
            bits, height, width, channels = _FRAME.unpack_from(data, start)
            if bits != 8 or channels not in (1, 3):
                raise ValueError("not 8-bit colour or grey")
        elif marker == _EXIF_OR_XMP and data.startswith(_EXIF, start) and orientation is None:
            orientation = _orientation(data[start + len(_EXIF) : at])
        elif marker != _EXIF_OR_XMP or data.startswith(_EXIF, start) or b"Orientation" in data[start:at]:
            raise ValueError("another kind of frame, a second EXIF, or XMP that may turn the photo")


def _orientation(exif: bytes) -> int:
    """Reads the orientation from EXIF, a small TIFF file whose first directory has entries of 12 bytes."""
    order = _BYTE_ORDERS.get(exif[:4])
    if order is None:
        raise ValueError("not the start of a TIFF file")
    (directory,) = struct.unpack_from(f"{order}I", exif, 4)
    (count,) = struct.unpack_from(f"{order}H", exif, directory)
    entries = exif[directory + 2 : directory + 2 + 12 * count]
    for tag, kind, values, value in struct.iter_unpack(f"{order}HHIH2x", entries):
        if tag == _ORIENTATION_TAG:
            if kind != _SHORT or values != 1:
                raise ValueError("not one short number")
            return int(value)
    return 1


def is_jpeg_stream(data: bytes) -> bool:
    """Tells whether the start of a file is Motion JPEG: pictures of one size, each right after the one before.

    Phones append a second picture to a photo too. They declare it as MPF, or else it is the only one and has EXIF.
    """
    if not data.startswith(_START) or data.rfind(_START) == 0:  # backwards, the search is twice as fast
        return False
    starts = [0]
    at = 0
    while len(starts) < 3 and (at := data.find(_START, at + 1)) > 0:
        if data[max(0, at - 2**12) : at].rstrip(b"\0\r\n").endswith(_END):
            starts.append(at)
    if len(starts) < (3 if b"Exif\0" in data[:64] else 2) or b"MPF\0" in data[:_HEADER_BYTES]:
        return False
    try:
        sizes = {simplejpeg.decode_jpeg_header(data[at : at + _HEADER_BYTES], strict=False)[:2] for at in starts}
    except ValueError:
        return False
    return len(sizes) == 1


def is_too_short(data: bytes, pixels: int) -> bool:
    """Tells whether the header promises more pixels than the file could hold."""
    return pixels > _PIXELS_IN_A_BYTE * len(data) and not any(marker in data for marker in _ARITHMETIC_CODING)


def check_length(data: bytes, pixels: int) -> None:
    """Refuses a file that is too short, before memory is taken for its pixels."""
    if is_too_short(data, pixels):
        raise MediaError(_TRUNCATED)


def repair_jpeg(data: bytes, colourspace: str) -> tuple[bytes, str]:
    """Repairs a file for Pillow, and returns it with its flaw as a clause, if it has one that is worth a notice.

    Raises MediaError if a part of the picture is missing. Decoders would fill that part with grey.
    """
    complaint = _complaint(data, colourspace)
    if "end of jpeg file" in complaint:
        data = data.removesuffix(b"\xff") + _END
        if "premature end" in _complaint(data, colourspace):
            raise MediaError(_TRUNCATED)
        return data, "lacks its end marker"
    if "premature end" in complaint:
        eighth = simplejpeg.decode_jpeg(data, colourspace, min_height=1, min_width=1, strict=False)
        if np.all(np.abs(eighth[-1].astype(int) - _MID_GREY) <= 1):
            raise MediaError(_TRUNCATED)
        return data, "is damaged in part"
    return data, "is damaged in part" if "bad huffman code" in complaint else ""


def _complaint(data: bytes, colourspace: str) -> str:
    """Returns what libjpeg objects to, if anything."""
    try:
        simplejpeg.decode_jpeg(data, colourspace, min_height=1, min_width=1)
    except ValueError as error:
        return str(error).lower()
    return ""

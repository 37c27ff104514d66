"""Reads the upright size of an ordinary JPEG, ten times as fast as Pillow opens one.

That counts in front of a GPU or a small network. Whatever is not ordinary is left to Pillow.
"""

import struct
from typing import NamedTuple

_SEGMENT = struct.Struct(">HH")  # the marker, and the length of what follows it
_FRAME = struct.Struct(">BHHB")  # bits of a sample, height, width, channels

_START_OF_IMAGE = b"\xff\xd8"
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
    """Returns the stored size and the orientation, or None unless it is an 8-bit JPEG in colour or grey."""
    if not data.startswith(_START_OF_IMAGE):
        return None
    try:
        return _walk_segments(data)
    except (ValueError, struct.error):
        return None


def _walk_segments(data: bytes) -> JpegHeader:
    height = width = 0
    orientation = None
    at = len(_START_OF_IMAGE)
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

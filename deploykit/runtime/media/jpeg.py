"""What is particular to JPEG: telling a camera's stream from a photo, and a small flaw from a missing part."""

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

"""Tells photos, videos and other files apart by their first bytes."""

from pathlib import Path

HEADER_BYTES = 600

_IMAGE_MAGIC = {
    "JPEG": (b"\xff\xd8\xff",),
    "PNG": (b"\x89PNG",),
    "GIF": (b"GIF87a", b"GIF89a"),
    "TIFF": (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"),
    "PPM": (b"P5\n", b"P6\n", b"P5 ", b"P6 "),
}
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"mif1", b"msf1")
_AUDIO_BRANDS = (b"M4A ", b"M4B ", b"M4P ")
_VIDEO_MAGIC = (b"\x1aE\xdf\xa3", b"\0\0\x01\xba", b"\0\0\x01\xb3", b"FLV\x01", b"0&\xb2u\x8ef\xcf\x11")
MEDIA_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".heic", ".heif", ".avif", ".ppm", ".pgm"}
    | {".mp4", ".m4v", ".mov", ".webm", ".mkv", ".avi", ".mpg", ".mpeg", ".mts", ".m2ts", ".flv", ".wmv", ".3gp"}
)


def image_format(header: bytes) -> str | None:
    """Pillow's name for it."""
    if header[4:8] == b"ftyp":
        brands = header[8 : int.from_bytes(header[:4])]
        if brands[:4] in (b"avif", b"avis") or (brands[:4] in _HEIF_BRANDS and b"avif" in brands):
            return "AVIF"
        return "HEIF" if brands[:4] in _HEIF_BRANDS else None
    if header[:4] == b"RIFF" and header[8:12] == b"WEBP":
        return "WEBP"
    if header[:2] == b"BM" and header[15:18] == bytes(3):  # the size of its second header is below 256
        return "BMP"
    return next((name for name, magic in _IMAGE_MAGIC.items() if header.startswith(magic)), None)


def transport_packet_bytes(header: bytes) -> int | None:
    """An MPEG transport stream has a G at the start of each packet, or after a camcorder's four-byte time."""
    return next((188 + skip for skip in (0, 4) if header[skip :: 188 + skip][:4] == b"GGGG"), None)


def is_video(header: bytes) -> bool:
    return (
        header.startswith(_VIDEO_MAGIC)
        or (header[:4] == b"RIFF" and header[8:12] == b"AVI ")
        or (header[4:8] == b"ftyp" and header[8:12] not in _AUDIO_BRANDS)
        or (header[4:8] in (b"moov", b"mdat", b"wide") and b"\0" in header)  # QuickTime from before `ftyp`
        or transport_packet_bytes(header) is not None
    )


def is_media(path: Path) -> bool:
    """Whether a file found in a folder is an input. A damaged `a.jpg` is one, so that it gets its error."""
    if path.suffix.lower() in MEDIA_SUFFIXES:
        return path.is_file() or not path.exists()
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            header = file.read(HEADER_BYTES)
    except OSError:
        return False
    return image_format(header) is not None or is_video(header)

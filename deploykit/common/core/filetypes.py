"""The one table of media formats. Folders, lists, the server and the decoders all ask it."""

import re
from dataclasses import dataclass
from pathlib import Path

HEADER_BYTES = 600


@dataclass(frozen=True)
class MediaFormat:
    name: str
    """Pillow's name for a photo format, and FFmpeg's for a video's demuxer."""
    suffixes: str
    start: bytes
    """A regular expression for the first bytes of a file."""


_HEIF_BRAND = rb"(?:hei[cxms]|hevc|m[is]f1)"
_START_CODE = rb"\x00{2,3}\x01"

PHOTO_FORMATS = (
    MediaFormat("JPEG", ".jpg .jpeg .jpe .jfif .mpo", rb"\xff\xd8\xff"),
    MediaFormat("PNG", ".png .apng", rb"\x89PNG"),
    MediaFormat("WEBP", ".webp", rb"RIFF.{4}WEBP"),
    MediaFormat("GIF", ".gif", rb"GIF8[79]a"),
    MediaFormat("BMP", ".bmp", rb"BM.{13}\x00{3}"),  # the size of its second header is below 256
    MediaFormat("TIFF", ".tif .tiff", rb"II[*+]\x00|MM\x00[*+]"),
    MediaFormat("AVIF", ".avif", rb".{4}ftyp(?:avi[fs]|" + _HEIF_BRAND + rb"(?:.{4}){1,6}avif)"),
    MediaFormat("HEIF", ".heic .heif .hif", rb".{4}ftyp" + _HEIF_BRAND),
    MediaFormat("PPM", ".ppm .pgm .pbm .pnm", rb"P[456]\s|P[123]\s+[\d#]"),
)

# Playlists and concat scripts are left out: they make FFmpeg open other files and URLs.
VIDEO_FORMATS = (
    # M4A, M4B and M4P are audio. QuickTime from before `ftyp` starts with another box.
    MediaFormat("mov", ".mp4 .m4v .mov .qt .3gp .3g2 .f4v", rb".{4}ftyp(?!M4[ABP] )|(?=.*\x00).{4}(?:moov|mdat|wide)"),
    MediaFormat("matroska", ".mkv .webm", rb"\x1aE\xdf\xa3"),
    MediaFormat("avi", ".avi", rb"RIFF.{4}AVI "),
    MediaFormat("mpeg", ".mpg .mpeg .vob", rb"\x00\x00\x01\xba"),
    # A G starts each packet, or follows a camcorder's four-byte time. `.ts` is also TypeScript, so content decides.
    MediaFormat("mpegts", ".mts .m2ts", rb"(?:G.{187}){3}G|.{4}(?:G.{191}){3}G"),
    MediaFormat("flv", ".flv", rb"FLV\x01"),
    MediaFormat("asf", ".wmv", rb"0&\xb2u\x8ef\xcf\x11"),
    MediaFormat("ogg", ".ogv", rb"OggS.*(?:\x80theora|OVP80)"),
    MediaFormat("ivf", ".ivf", rb"DKIF"),
    MediaFormat("yuv4mpegpipe", ".y4m", rb"YUV4MPEG2"),
    # Streams without a container, as cameras write them.
    MediaFormat("h264", ".h264 .264", _START_CODE + rb"[\x06\x09\x27\x47\x67]"),
    MediaFormat("hevc", ".h265 .265 .hevc", _START_CODE + rb"[\x40\x46]\x01"),
    MediaFormat("mpegvideo", ".m1v .m2v", rb"\x00\x00\x01\xb3"),
    MediaFormat("m4v", "", rb"\x00\x00\x01\xb0"),
    # Motion JPEG starts as a photo does; `runtime/media/jpeg.py` tells them apart.
    MediaFormat("mjpeg", ".mjpeg .mjpg", rb"\xff\xd8\xff"),
)

PHOTO_SUFFIXES = frozenset(suffix for format in PHOTO_FORMATS for suffix in format.suffixes.split())
MEDIA_SUFFIXES = PHOTO_SUFFIXES.union(*(format.suffixes.split() for format in VIDEO_FORMATS))


def _first_match(formats: tuple[MediaFormat, ...], header: bytes) -> str | None:
    return next((format.name for format in formats if re.match(format.start, header, re.DOTALL)), None)


def image_format(header: bytes) -> str | None:
    """Returns Pillow's name for the photo format that starts with these bytes, or None."""
    return _first_match(PHOTO_FORMATS, header)


def video_format(header: bytes) -> str | None:
    """Returns FFmpeg's name for the video format that starts with these bytes, or None.

    Ask `image_format` first: HEIF and JPEG photos start as videos do.
    """
    return _first_match(VIDEO_FORMATS, header)


def is_media(path: Path) -> bool:
    """Tells whether a file found in a folder is an input. A damaged `a.jpg` is one, so that it gets its error."""
    if path.suffix.lower() in MEDIA_SUFFIXES:
        return path.is_file() or not path.exists()
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            header = file.read(HEADER_BYTES)
    except OSError:
        return False
    return image_format(header) is not None or video_format(header) is not None


def numbered_frames(folder: Path) -> list[Path]:
    """Returns a folder's photos in the order of their numbers if they are one video's frames, and otherwise none.

    Frames share a name but for a number at its end, as in `img_00001.jpg`, and lie beside no other media or folder.
    """
    frames: list[tuple[int, Path]] = []
    patterns = set()
    for path in folder.iterdir():
        if path.name.startswith("."):
            continue
        if not path.is_dir() and not is_media(path):
            continue
        prefix = path.stem.rstrip("0123456789")
        number = path.stem.removeprefix(prefix)
        patterns.add((prefix, path.suffix))
        if not number or path.suffix.lower() not in PHOTO_SUFFIXES or len(patterns) > 1:
            return []
        frames.append((int(number), path))
    if len(frames) < 2:
        return []
    return [path for _, path in sorted(frames)]

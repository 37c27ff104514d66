"""Reads text in the encodings that editors and spreadsheets save, and keeps users' text from acting as more."""

import logging
import re
from pathlib import Path

from deploykit.common.core.filetypes import is_media
from deploykit.errors import UsageError

log = logging.getLogger(__name__)

# C0 and C1 controls, line separators, the marks that reorder text, and the stand-ins for undecodable bytes.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def read_text(path: Path, max_megabytes: int) -> str:
    """Returns the text of a file, with each line ending in `\\n`.

    Raises:
        UsageError: The file cannot be read, is larger than `max_megabytes`, or is not text in a known encoding.
    """
    import chardet  # slow to import, and most commands read no text

    data = _read_bytes(path, max_megabytes)
    encoding = chardet.detect(data, max_bytes=len(data) + 1, encoding_era=chardet.EncodingEra.MODERN_WEB)["encoding"]
    if encoding is None:
        kind = "a photo or video, not a text file" if is_media(path) else "not a text file; save it as UTF-8 text"
        raise UsageError(f"{path} is {kind}.")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:  # despite its docs, chardet may name an encoding that a damaged file breaks
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: this is not text in a known encoding; save it as UTF-8.") from error
    if not encoding.lower().startswith("utf") and not data.isascii():
        log.warning("%s is not UTF-8, so it was read as %s; if that is wrong, save it as UTF-8.", path, encoding)
    return re.sub(r"\r+\n?", "\n", text.replace("\ufeff", ""))


def _read_bytes(path: Path, max_megabytes: int) -> bytes:
    limit = max_megabytes * 10**6
    too_large = UsageError(f"{path} is over the limit of {max_megabytes:,} MB for such a file; check the path.")
    try:
        if path.stat().st_size > limit:
            raise too_large
        with path.open("rb") as file:
            data = file.read(limit + 1)  # a pipe or a device has no size
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    if len(data) > limit:
        raise too_large
    return data


def as_text(file_name: str) -> str:
    """Returns a file's name as a manifest can hold it: bytes that are not UTF-8 are spelled out."""
    return file_name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def printable(text: str) -> str:
    """Spells out control characters and undecodable bytes, which a terminal would act on or choke on."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def csv_cell(text: str) -> str:
    """Makes text safe for CSV. A spreadsheet would run a cell that starts like a formula, so that gets a quote."""
    if text.lstrip().startswith(("=", "+", "-", "@")):
        text = f"'{text}"
    return printable(text)

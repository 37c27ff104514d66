"""Signs the pictures that deploykit writes, so that a later run can tell them from a user's files.

The signature is a comment with the hash of the rest of the file. So a mask that was corrected by hand is the user's.
"""

import hashlib
import zlib
from pathlib import Path

_TEXT = b"Written by deploykit, sha256 "
_PNG = b"\x89PNG"
_END_OF_PNG_HEADER = 33  # IHDR must come first
_END_OF_JFIF_HEADER = 20


def signed(picture: bytes) -> bytes:
    """Adds the signature to a PNG or a JPEG that Pillow has encoded."""
    at, comment = _comment_for(picture)
    return picture[:at] + comment + picture[at:]


def is_signed(path: Path) -> bool:
    """Tells whether the path is a file, and not a link, that is exactly as `signed` made it."""
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        content = file.read(100)
        if _TEXT not in content:
            return False
        content += file.read()
    at, comment = _comment_for(content[: len(_PNG)])  # its place and its length depend on the format alone
    return signed(content[:at] + content[at + len(comment) :]) == content


def _comment_for(picture: bytes) -> tuple[int, bytes]:
    """Returns where the comment goes, and its bytes: a tEXt chunk of PNG, or a COM segment of JPEG."""
    text = _TEXT + hashlib.sha256(picture).hexdigest().encode()
    if picture.startswith(_PNG):
        data = b"Comment\0" + text
        return _END_OF_PNG_HEADER, len(data).to_bytes(4) + b"tEXt" + data + zlib.crc32(b"tEXt" + data).to_bytes(4)
    return _END_OF_JFIF_HEADER, b"\xff\xfe" + (2 + len(text)).to_bytes(2) + text

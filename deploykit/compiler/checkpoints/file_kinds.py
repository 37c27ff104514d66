"""Tells what a file is by its content. A `.pth.tar` is seldom a tar, and what `torch.save` writes is itself a zip."""

import gzip
import lzma
import posixpath
import re
import tarfile
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path

SUFFIXES = (".pt", ".pth", ".th", ".bin", ".ckpt", ".pth.tar", ".safetensors")
GRAPHS = {"onnx": "an ONNX graph", "pt2": "a program of torch.export", "torchscript": "a TorchScript program"}
"""What messages call the finished graphs, which people take for a model or a checkpoint."""
DAMAGE = (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, lzma.LZMAError, EOFError)

_STARTS = {
    "safetensors": rb"(?=.{0,7}\0).{8}\{",  # first, since the length that it starts with may look like any other
    "onnx": rb"\x08[\x01-\x20][\x12\x1a\x3a]",  # the number of its format, and then its producer or its graph
    "gzip": rb"\x1f\x8b",
    "bzip2": rb"BZh",
    "xz": rb"\xfd7zXZ",
    "zipped": rb"PK",
    "pickle": rb"\x80",
    "json": rb"\s*\{",
    "page": rb"\s*(<|version https://git-lfs)",
}
_ZIPS_BY_MEMBER = {"archive_format": "pt2", "constants.pkl": "torchscript", "data.pkl": "zipped"}
_OLD_TORCH_MEMBERS = {"sys_info", "pickle", "tensors", "storages"}


def kind_by_start(path: Path) -> str:
    """Returns a key of `_STARTS`, or else `unknown`."""
    with path.open("rb") as file:
        header = file.read(64)
    return next((kind for kind, start in _STARTS.items() if re.match(start, header, re.DOTALL)), "unknown")


def kind_of(path: Path) -> str:
    """Refines `kind_by_start` by a file's members: `zip` or `tar` for an archive of other files, or one of `GRAPHS`."""
    kind = kind_by_start(path)
    # `zipfile` looks only at a file's end, so it would also open a tar whose last member is a checkpoint.
    if kind == "zipped":
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            names = {posixpath.basename(name) for name in archive.namelist()}
            return next((kind for name, kind in _ZIPS_BY_MEMBER.items() if name in names), "zip")
    with suppress(*DAMAGE, OSError), tarfile.open(path) as tar:
        if (first := tar.next()) and first.name not in _OLD_TORCH_MEMBERS:
            return "tar"
    return kind

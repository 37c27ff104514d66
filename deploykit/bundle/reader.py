"""Opens a bundle, and refuses one that is damaged or too new."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from deploykit.bundle.manifest import FORMAT, FORMAT_VERSION, MANIFEST_FILE, FileRecord, GraphName, Manifest
from deploykit.errors import BundleError, first_line


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def record_of(path: Path) -> FileRecord:
    return FileRecord(sha256=sha256_of(path), size=path.stat().st_size)


def _damaged(folder: Path, cause: str) -> BundleError:
    return BundleError(f"The bundle {folder} is damaged: {cause}; copy or export it again.")


def read_raw_manifest(folder: Path) -> dict[str, Any]:
    """The manifest of a bundle of any format version, as plain data."""
    if not folder.exists():
        raise BundleError(f"There is no bundle at {folder}; make one with `deploykit export -o {folder}`.")
    if not (folder / MANIFEST_FILE).is_file():
        raise BundleError(f"{folder} is not a bundle: a bundle is a folder that holds {MANIFEST_FILE}.")
    try:
        raw = json.loads((folder / MANIFEST_FILE).read_bytes())
    except (ValueError, RecursionError) as error:
        raise _damaged(folder, f"{MANIFEST_FILE} is not JSON ({first_line(error)})") from error
    if not isinstance(raw, dict) or raw.get("format") != FORMAT:
        raise BundleError(f"{folder} is not a bundle: its {MANIFEST_FILE} was not written by deploykit.")
    return raw


@dataclass(frozen=True)
class Bundle:
    """Sizes are checked on opening and hashes on use, so that a start reads only the graph that it runs."""

    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        folder = Path(path)
        raw = read_raw_manifest(folder)
        version = raw.get("format_version")
        if not isinstance(version, int):
            raise _damaged(folder, f"{MANIFEST_FILE} has no format version")
        if version > FORMAT_VERSION:
            raise BundleError(
                f"The bundle {folder} has format {version}, and this deploykit reads up to {FORMAT_VERSION}; "
                "upgrade deploykit."
            )
        try:
            manifest = Manifest.model_validate(raw)
        except ValidationError as error:
            problem = error.errors()[0]
            where = ".".join(map(str, problem["loc"]))
            raise _damaged(folder, f"{MANIFEST_FILE} is wrong at {where} ({problem['msg']})") from error
        if unlisted := [graph.file for graph in manifest.graphs.values() if graph.file not in manifest.files]:
            raise _damaged(folder, f"{MANIFEST_FILE} does not list {unlisted[0]}")
        for name, record in manifest.files.items():
            if not (folder / name).is_file():
                raise _damaged(folder, f"{name} is missing")
            if (size := (folder / name).stat().st_size) != record.size:
                raise _damaged(folder, f"{name} has {size} bytes where {record.size} were written")
        return cls(folder, manifest)

    def file(self, name: str) -> Path:
        """The path of one of the bundle's files, once its hash has been checked."""
        if name not in self.manifest.files:
            raise _damaged(self.folder, f"{MANIFEST_FILE} does not list {name}")
        if sha256_of(self.folder / name) != self.manifest.files[name].sha256:
            raise _damaged(self.folder, f"{name} does not match its hash")
        return self.folder / name

    def check_hashes(self) -> None:
        for name in self.manifest.files:
            self.file(name)

    def graph_file(self, graph: GraphName) -> Path:
        return self.file(self.manifest.graphs[graph].file)

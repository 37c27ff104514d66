"""Opens a bundle, and refuses one that is damaged or too new."""

import hashlib
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Self

from pydantic import ValidationError

from deploykit.common.bundle.graphs import GraphFile, GraphKind, StoredFile, damaged, sha256_of
from deploykit.common.bundle.manifest import (
    FORMAT,
    FORMAT_VERSION,
    MANIFEST_FILE,
    REPORT_FILE,
    FileRecord,
    Manifest,
)
from deploykit.common.bundle.migration import RawManifest, migrated
from deploykit.errors import BundleError, GateError, UnavailableError, UsageError, first_line
from deploykit.spelling import flag

_VERSION_DIGITS = 12


@dataclass(frozen=True)
class Bundle:
    """Sizes are checked on opening and hashes on use, so that a start reads only the graph that it runs."""

    folder: Path
    manifest: Manifest
    version: str = ""
    """The start of the SHA-256 of its manifest, which holds the other files' hashes. Empty during an export."""

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        if not isinstance(path, str | os.PathLike):
            raise UsageError(f"The bundle must be the path of a folder, not a {type(path).__name__}.")
        folder = Path(path)
        content = _manifest_bytes(folder)
        manifest = _validated(_parsed(content, folder), folder)
        for graph in manifest.graphs.values():
            if graph.file not in manifest.files:
                raise damaged(folder, f"{MANIFEST_FILE} does not list {graph.file}")
        for name, record in manifest.files.items():
            if not (folder / name).is_file():
                raise damaged(folder, f"{name} is missing")
            size = (folder / name).stat().st_size
            if size != record.size:
                raise damaged(folder, f"{name} has {size} bytes where {record.size} were written")
        return cls(folder, manifest, version_of(content))

    def with_threshold(self, threshold: float | None) -> Self:
        """Returns the same bundle with another threshold, in memory only. None leaves the stored one.

        Raises:
            UsageError: The task has no threshold, or this one is no number from 0 to 1.
        """
        if threshold is None:
            return self
        if not isinstance(threshold, Real) or not 0 <= threshold <= 1:
            raise UsageError(f"The threshold must be a number from 0 to 1, not {threshold!r}.")
        manifest = self.manifest.with_threshold(float(threshold))
        manifest.make_task()
        return replace(self, manifest=manifest)

    def with_keyframes(self, wanted: bool) -> Self:
        """Returns the bundle sampling keyframes if `wanted`, in memory only. Raises UsageError if it cannot."""
        if not wanted:
            return self
        if self.manifest.sampling.frames_per_segment > 1:
            raise UsageError(
                f"This model takes neighbouring frames, and keyframes lie too far apart; leave out {flag('keyframes')}."
            )
        sampling = self.manifest.sampling.model_copy(update={"keyframes": True})
        return replace(self, manifest=self.manifest.model_copy(update={"sampling": sampling}))

    @property
    def has_failed(self) -> bool:
        """Whether `verify --save` has stored that it loses too much against float. An export seals no such bundle."""
        gates = self.manifest.accuracy.gates if self.version and self.manifest.accuracy else ()
        return any(gate.verdict == "fail" and gate.against == "float" for gate in gates)

    def refuse_if_failed(self) -> None:
        if self.has_failed:
            raise GateError(
                f"The stored verdict on {self.folder} is failed, so it is not to be shipped; export it again, "
                "or store another with `deploykit verify DATA --save`."
            )

    def stored(self, name: str) -> StoredFile:
        if name not in self.manifest.files:
            raise damaged(self.folder, f"{MANIFEST_FILE} does not list {name}")
        return StoredFile(self.folder / name, self.manifest.files[name].sha256)

    def file(self, name: str) -> Path:
        """Returns the path of one of the bundle's files, once its hash has been checked."""
        return self.stored(name).checked_path()

    def check_hashes(self) -> None:
        for name in self.manifest.files:
            self.file(name)

    def graph(self, name: str) -> GraphFile:
        manifest, described = self.manifest, self.manifest.graphs[name]
        variant = manifest.variant(described.variant)
        return GraphFile(
            name=name,
            kind=described.kind,
            variant=described.variant,
            file=self.stored(described.file),
            input=variant.input or manifest.input,
            preprocessing=variant.preprocessing or manifest.preprocessing,
            outputs=variant.outputs or manifest.outputs,
            condensed=described.condensed,
        )

    def find_graph(self, kind: GraphKind, variant: str | None = None) -> GraphFile | None:
        """Finds a variant's graph of this kind, if the bundle holds one. The default variant is the cascade's last."""
        for name, graph in self.manifest.graphs.items():
            if graph.kind == kind.of_file and graph.variant == (variant or self.manifest.last_variant):
                return replace(self.graph(name), kind=kind)
        return None

    def first_graph(self, kinds: Iterable[GraphKind]) -> GraphFile | None:
        """Finds the last variant's graph of the first of these kinds that the bundle holds and offers."""
        return next((graph for kind in kinds if self.manifest.offers(kind) and (graph := self.find_graph(kind))), None)

    @property
    def reference(self) -> GraphFile:
        """The user's float model, untouched. Raises UnavailableError if `pack` has left it out."""
        if self.manifest.reference is None:
            raise UnavailableError(f"{self.folder} was packed without its float graph; use the whole bundle.")
        return self.graph(self.manifest.reference)


def version_of(manifest: bytes) -> str:
    return hashlib.sha256(manifest).hexdigest()[:_VERSION_DIGITS]


def record_of(path: Path) -> FileRecord:
    return FileRecord(sha256=sha256_of(path), size=path.stat().st_size)


def own_file_names(folder: Path) -> set[str]:
    """Returns the names of a bundle's manifest, its report and the files that it lists, whatever its format version.

    Raises:
        BundleError: The folder has no manifest that tells the bundle's files from the user's.
    """
    raw = _parsed(_manifest_bytes(folder), folder)
    files = raw.get("files", {})
    if not isinstance(files, dict):
        raise damaged(folder, f"{MANIFEST_FILE} does not list its files")
    return {MANIFEST_FILE, *files} | ({REPORT_FILE} if raw.get("has_report") else set())


def _manifest_bytes(folder: Path) -> bytes:
    if not folder.exists():
        raise BundleError(f"There is no bundle at {folder}; make one with `deploykit export -o {folder}`.")
    if not (folder / MANIFEST_FILE).is_file():
        raise BundleError(f"{folder} is not a bundle: a bundle is a folder that holds {MANIFEST_FILE}.")
    return (folder / MANIFEST_FILE).read_bytes()


def _parsed(content: bytes, folder: Path) -> RawManifest:
    try:
        raw = json.loads(content)
    except (ValueError, RecursionError) as error:
        # Without its manifest, nothing tells the bundle's files from the user's, so no command will replace it.
        cause = f"{MANIFEST_FILE} is not JSON ({first_line(error)})"
        raise BundleError(
            f"The bundle {folder} is damaged: {cause}; remove it, and copy or export it again."
        ) from error
    if not isinstance(raw, dict) or raw.get("format") != FORMAT:
        raise BundleError(f"{folder} is not a bundle: its {MANIFEST_FILE} was not written by deploykit.")
    return raw


def _validated(raw: RawManifest, folder: Path) -> Manifest:
    version = raw.get("format_version")
    if not isinstance(version, int):
        raise damaged(folder, f"{MANIFEST_FILE} has no format version")
    if version > FORMAT_VERSION:
        raise BundleError(
            f"The bundle {folder} has format {version}, and this deploykit reads up to {FORMAT_VERSION}; "
            "upgrade deploykit."
        )
    try:
        raw = migrated(raw)
    except (KeyError, TypeError, AttributeError) as error:
        raise damaged(folder, f"{MANIFEST_FILE} is not of format {version} ({first_line(error)})") from error
    try:
        return Manifest.model_validate(raw)
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"])).removeprefix("meaning.") or "its top level"
        raise damaged(folder, f"{MANIFEST_FILE} is wrong at {where} ({problem['msg']})") from error

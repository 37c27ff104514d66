"""Finds the files that a list or a COCO file names, also where it gives old folders, or no folders or suffixes."""

import logging
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from deploykit.common.core.filetypes import MEDIA_SUFFIXES
from deploykit.common.datasets.folders import files_under
from deploykit.common.datasets.pairing import speaks_of_labels, words_in
from deploykit.errors import UsageError, join_first, quoted

log = logging.getLogger(__name__)

_FOLDER_OF_LISTS = re.compile(r"annotations?|anns?|labels?|lists?|splits?|meta(data)?|imagesets", re.IGNORECASE)
_USUAL_FOLDERS = ("images", "JPEGImages", "data")
_MAX_RIVALS = 100  # keeps the cost linear where thousands of folders each hold a 0.jpg


class _Match(NamedTuple):
    """A file whose path ends as a name does."""

    file: Path
    folder: Path
    """The folder that the fitting parts of the name are relative to."""


def located(name: str, folder: Path, clips: bool) -> Path | None:
    """Finds a file at its written path, also with Windows's separators and either Unicode form of accents."""
    exists = os.path.exists if clips else os.path.isfile  # pathlib's tests raise on a name that is too long
    for path in dict.fromkeys((name, name.replace("\\", "/"))):
        for spelling in dict.fromkeys((path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path))):
            if spelling and exists(folder / spelling):
                return folder / spelling
    return None


def dataset_folder(listing: Path) -> Path:
    """Returns a list's own folder, or the one above if the list lies in a folder such as `annotations`."""
    here = Path(os.path.abspath(listing.parent))  # noqa: PTH100 - resolving would follow links
    if here.parent.name == "ImageSets":  # VOC's lists lie one level deeper
        return _above(_above(listing.parent))
    return _above(listing.parent) if _FOLDER_OF_LISTS.fullmatch(here.name) else listing.parent


def find_files(names: Sequence[str], listing: Path, clips: bool = False) -> list[Path]:
    """Returns the file of each name. One that is missing gets a path all the same, so that it counts as failed.

    Names are paths relative to the list. If most of them are not, each means the file whose path ends most like it.

    Raises:
        UsageError: A name fits several files, or several names fit one file.
    """
    files = [located(name, listing.parent, clips) for name in names]
    if 2 * files.count(None) > len(files):
        matches = _search(names, files_under(dataset_folder(listing), clips)) or _search(names, _beside(listing, clips))
        if chosen := _one_each(matches, listing):
            name, (file, folder) = next(iter(chosen.items()))
            level = logging.INFO if len(_parts(name)) == len(file.relative_to(folder).parts) else logging.WARNING
            log.log(level, "%s: files were found by the ends of their names, such as %s for %r.", listing, file, name)
            return [chosen[name].file if name in chosen else folder / name for name in names]
    return [file or listing.parent / name for file, name in zip(files, names, strict=True)]


def _above(folder: Path) -> Path:
    return folder / ".." if folder.name in ("", "..") or folder.is_symlink() else folder.parent


def _beside(listing: Path, clips: bool) -> Iterator[Path]:
    """Yields what may be a list's images one folder up. Any other folder there may hold another dataset."""
    above = _above(listing.parent)
    for entry in files_under(above, with_folders=True, depth=0):
        is_its_split = f"_{listing.stem}".endswith(f"_{entry.name}")
        if entry.is_dir() and (is_its_split or entry.name in _USUAL_FOLDERS):
            yield from files_under(entry, clips)
        elif entry.is_file():
            yield entry


def _parts(path: str) -> list[str]:
    parts = re.split(r"[/\\]", unicodedata.normalize("NFC", path).casefold())
    return [part for part in parts if part not in ("", ".")]


def _search(names: Sequence[str], files: Iterable[Path]) -> dict[str, list[_Match]]:
    """Returns, for each name that any file fits, the files that fit the most of its parts."""
    parts_of = {name: tuple(_parts(name)) for name in names}
    endings = {parts[start:] for parts in parts_of.values() for start in range(len(parts))}
    by_ending: dict[tuple[str, ...], list[Path]] = defaultdict(list)
    for file in files:
        is_media = file.suffix.lower() in MEDIA_SUFFIXES
        if is_media or file.is_dir():
            *folders, name = _parts(str(file))
            for last in (name, name.rpartition(".")[0]) if is_media else (name,):
                for start in range(len(folders), -1, -1):
                    if (ending := (*folders[start:], last)) not in endings:
                        break
                    by_ending[ending].append(file)
    matches = {}
    for name, parts in parts_of.items():
        dropped = next((start for start in range(len(parts)) if parts[start:] in by_ending), None)
        if dropped is not None:
            matches[name] = (parts[dropped:], dropped)
    # A name that fits worse than the others is a missing file, whose namesake lies in another class or split.
    most_shared = max((len(ending) for ending, _ in matches.values()), default=0)
    least_dropped = min((dropped for _, dropped in matches.values()), default=0)
    return {
        name: [_Match(file, file.parents[len(ending) - 1]) for file in by_ending[ending][:_MAX_RIVALS]]
        for name, (ending, dropped) in matches.items()
        if len(ending) == most_shared or dropped == least_dropped
    }


def _one_each(matches: dict[str, list[_Match]], listing: Path) -> dict[str, _Match]:
    """Chooses each name's file. Where a name fits several, all names are taken from the likeliest folder."""
    if any(len(own) > 1 for own in matches.values()):
        folders = {match.folder for own in matches.values() for match in own}
        ranks = {folder: _likelihood(folder, listing) for folder in folders}
        best = max(ranks.values())
        matches = {name: [match for match in own if ranks[match.folder] == best] for name, own in matches.items()}
    names_of_files: dict[Path, str] = {}
    for name, own in matches.items():
        if len(own) > 1:
            rivals = join_first(match.file for match in own)
            raise UsageError(
                f"{listing}: {quoted(name)} could be any of {rivals}; write its path from the list's folder."
            )
        if own and _parts(other := names_of_files.setdefault(own[0].file, name)) != _parts(name):
            raise UsageError(
                f"{listing}: {quoted(other)} and {quoted(name)} both fit only {own[0].file}; write each path from the "
                "list's folder."
            )
    return {name: own[0] for name, own in matches.items() if own}


def _likelihood(folder: Path, listing: Path) -> tuple[bool, bool, float]:
    """Ranks a folder: not one of masks, then named like the list, as `val` is for `instances_val.json`, then usual."""
    way = os.path.relpath(folder, listing.parent)
    is_named_alike = not set(words_in(way)).isdisjoint(words_in(listing.stem))
    is_usual = way == "." or folder.name in _USUAL_FOLDERS
    return not speaks_of_labels(way), is_named_alike, 1 / len(Path(way, "file").parts) if is_usual else 0

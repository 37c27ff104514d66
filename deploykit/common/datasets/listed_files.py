"""Finds the files that a list or a COCO file names, also where it gives old folders, or no folders or suffixes."""

import logging
import os
import re
import unicodedata
from collections import Counter, defaultdict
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
_MOST_RIVALS = 100  # keeps the cost linear where thousands of folders each hold a 0.jpg


class _Match(NamedTuple):
    """A file whose path ends as a name does."""

    file: Path
    shared: int
    """How many parts of the name fit, counted from its end."""
    dropped: int

    @property
    def folder(self) -> Path:
        """The folder that the fitting parts are relative to."""
        return self.file.parents[self.shared - 1]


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
    matches = {}
    if 2 * files.count(None) > len(files):
        matches = _search(names, files_under(dataset_folder(listing), clips)) or _search(names, _beside(listing, clips))
    if not matches:
        return [file or listing.parent / name for file, name in zip(files, names, strict=True)]
    chosen = _one_each(matches, listing)
    first = next(iter(chosen))
    log.log(
        logging.WARNING if chosen[first].dropped else logging.INFO,
        "%s: files were found by the ends of their names, such as %s for %s.",
        *(listing, chosen[first].file, quoted(first)),
    )
    return [chosen[name].file if name in chosen else chosen[first].folder / name for name in names]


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


def _is_named_like(folder: str, listing: Path) -> bool:
    """Tells whether a folder shares a word with the list's name, as `val2017` does with `instances_val2017.json`."""
    return any(word in words_in(listing.stem) for word in words_in(folder) if not speaks_of_labels(word))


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
        name: [_Match(file, len(ending), dropped) for file in by_ending[ending][:_MOST_RIVALS]]
        for name, (ending, dropped) in matches.items()
        if len(ending) == most_shared or dropped == least_dropped
    }


def _one_each(matches: dict[str, list[_Match]], listing: Path) -> dict[str, _Match]:
    """Where a name fits several files, all names are taken from the likeliest folder."""
    if any(len(own) > 1 for own in matches.values()):
        folders = _likeliest(Counter(match.folder for own in matches.values() for match in own), listing)
        matches = {name: [match for match in own if match.folder in folders] for name, own in matches.items()}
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


def _likeliest(counts: Counter[Path], listing: Path) -> set[Path]:
    """Ranks the folders, given how many of the names each holds, and returns all of the best rank."""

    def rank(folder: Path) -> tuple[bool, bool, bool, float]:
        way = os.path.relpath(folder, listing.parent)
        is_usual = way == "." or folder.name in _USUAL_FOLDERS
        nearness = 1 / len(Path(way, "file").parts) if is_usual else 0
        return not speaks_of_labels(way), _is_named_like(way, listing), 2 * counts[folder] > most, nearness

    most = max(counts.values())
    ranks = {folder: rank(folder) for folder in counts}
    best = max(ranks.values())
    return {folder for folder in ranks if ranks[folder] == best}

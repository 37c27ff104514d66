"""Pairs files of labels, such as masks or VOC's XML, with their photos by name, wherever they lie in a folder."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

from deploykit.errors import UsageError, join_first

_PHOTO_WORD = re.compile(r"(jpeg)?(image|img|photo)s?|leftimg8bit")
_LABEL_WORD = re.compile(r"(mask|label|xml|ann|gt|seg|trimap)s?|\w*annot\w*|segmentation\w*|groundtruth|gtfine")


class Pairs(NamedTuple):
    """The photos of a folder, and their label files of one kind."""

    photos: list[Path]
    """With or without a label file. If the folder has masks, only those from the same top folders as their photos."""
    files: dict[Path, Path]
    """The label file of each photo that has one."""
    orphans: list[Path]
    """The label files that have no photo."""
    has_masks: bool


def words_in(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.casefold())


def speaks_of_labels(name: str) -> bool:
    """Tells whether the name of a file or a folder has a word such as `mask` or `annotations`."""
    return any(map(_LABEL_WORD.fullmatch, words_in(name)))


def _own_words(name: str) -> list[str]:
    """Returns the words of a name, without those that only say whether it is a photo or a label."""
    return [word for word in words_in(name) if not (_PHOTO_WORD.fullmatch(word) or _LABEL_WORD.fullmatch(word))]


def pair_by_name(label_files: Sequence[Path], photos: Sequence[Path]) -> dict[Path, Path]:
    """Maps each photo that has a label file to it, by the strictest rule that pairs the most.

    Names are compared as they are, then without words such as `image` and `mask`, then also without the label's last
    word, as in `a_L.png`. Each is tried with the folders, and then without.

    Raises:
        UsageError: A label file fits several photos, or a photo has several.
    """
    best: dict[Path, list[Path]] = {}
    for with_folders, looseness in product((True, False), range(3)):
        by_key = defaultdict(list)
        for photo in photos:
            by_key[_key(photo, with_folders, min(looseness, 1))].append(photo)
        fitting = {file: by_key[key] for file in label_files if (key := _key(file, with_folders, looseness)) in by_key}
        best = max(best, fitting, key=len)
        if len(best) == len(label_files):
            break
    owners: dict[Path, Path] = {}
    for file, own in best.items():
        if len(own) > 1:
            raise UsageError(
                f"{join_first(own)} have the same name, so {file} could mean either; move all but one away."
            )
        if owners.setdefault(own[0], file) != file:
            raise UsageError(f"{owners[own[0]]} and {file} could both be the label of {own[0]}; move one away.")
    return owners


def _key(file: Path, with_folders: bool, looseness: int) -> tuple[str, ...]:
    name = _own_words(file.stem) if looseness else [file.stem]
    folders = _own_words(str(file.parent)) if with_folders else []
    return (*folders, "/", *(name[:-1] if looseness == 2 else name))

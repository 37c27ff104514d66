"""Finds the files of labels in a folder, masks or VOC's XML, and pairs them with their photos by name."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from deploykit.common.datasets.folders import files_under, photos_under
from deploykit.errors import UsageError, join_first

log = logging.getLogger(__name__)

# Where a photo has several masks, as in VOC and Cityscapes, these hold the classes and the others objects or colours.
_PREFERRED = ("masks", "labels", "annotations", "segmentationclass", "labeltrainids", "labelids")
_LOSSLESS_SUFFIXES = (".png", ".gif", ".bmp", ".tif", ".tiff", ".pgm")
_FILES_TO_JUDGE = 3
_FEW_LEVELS = 32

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


def _pair_by_name(label_files: Sequence[Path], photos: Sequence[Path]) -> dict[Path, Path]:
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


def find_voc(root: Path) -> Pairs:
    """Pairs the photos with XML files by their names, since `<filename>` is often stale. Masks are no photos."""
    found = find_masks(root)
    files = [file for file in files_under(root) if file.suffix.lower() == ".xml"]
    files = [file for file in files if speaks_of_labels(str(file.parent.relative_to(root)))] or files
    pairs = _pair_by_name(files, found.photos)
    return found._replace(files=pairs, orphans=sorted({*files} - {*pairs.values()}))


def find_masks(root: Path) -> Pairs:
    """Finds the masks: a series of files that hold few levels, and are named after other files that do not."""
    files = [file.relative_to(root) for file in photos_under(root)]
    for sign, series in enumerate(_candidate_series(files)):
        masks = {file for members in series.values() if _are_masks(members, root) for file in members}
        best = min(map(_preference, masks), default=0)
        wanted = [root / file for file in sorted(masks) if _preference(file) == best]
        photos = [root / file for file in files if file not in masks]
        if pairs := _pair_by_name(wanted, photos):
            log.info("Took %d files of %s as masks, such as %s.", len(pairs), root, next(iter(pairs.values())))
            folders = {_top_folder(photo.relative_to(root)) for photo in pairs}
            photos = [photo for photo in photos if _top_folder(photo.relative_to(root)) in folders]
        if pairs or (sign == 0 and wanted and photos):  # a folder of masks counts, even if none is named after a photo
            return Pairs(photos, pairs, sorted({*wanted} - {*pairs.values()}), has_masks=True)
    return Pairs([root / file for file in files], {}, [], has_masks=False)


def _candidate_series(files: list[Path]) -> Iterator[dict[tuple[str, ...], list[Path]]]:
    """Yields the files that may be masks, in groups that are named alike, from the surest sign to the weakest."""
    stems = {tuple(words_in(file.stem)) for file in files}
    for may_be_mask in (
        lambda file: speaks_of_labels(str(file.parent)),
        lambda file: speaks_of_labels(file.stem),
        lambda file: file.suffix.lower() in _LOSSLESS_SUFFIXES,
    ):
        series = defaultdict(list)
        for file in filter(may_be_mask, files):
            words = words_in(file.stem)
            ending = words[-1:] if tuple(words[:-1]) in stems else []  # as in a_L.png beside a.png
            series[_top_folder(file), file.suffix, *ending].append(file)
        yield series


def _top_folder(file: Path) -> str:
    return file.parts[0] if len(file.parts) > 1 else ""


def _preference(mask: Path) -> int:
    names = [*map(str.casefold, mask.parent.parts), *words_in(mask.stem)[-1:]]
    return next((rank for rank, name in enumerate(_PREFERRED) if name in names), len(_PREFERRED))


def _are_masks(series: list[Path], root: Path) -> bool:
    """Tells whether most of a sample hold few levels, which photos of people in face masks do not."""
    sample = series[:: max(1, len(series) // _FILES_TO_JUDGE)]
    return 2 * sum(_holds_few_levels(root / file) for file in sample) > len(sample)


def _holds_few_levels(file: Path) -> bool:
    try:
        with Image.open(file) as image:
            levels = np.asarray(image if len(image.getbands()) == 1 else image.convert("L"))
    except Exception:  # a damaged file gets its error where it is read
        return speaks_of_labels(f"{file.parent.name} {file.stem}")
    _, counts = np.unique(levels, return_counts=True)
    return bool(np.sort(counts)[-_FEW_LEVELS:].sum() > 0.8 * counts.sum())

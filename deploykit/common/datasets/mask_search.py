"""Tells the masks in a folder from its photos, by their names and by what they hold."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from deploykit.common.core.filetypes import PHOTO_SUFFIXES
from deploykit.common.datasets.folders import files_under
from deploykit.common.datasets.pairing import Pairs, pair_by_name, speaks_of_labels, words_in

log = logging.getLogger(__name__)

# Where a photo has several masks, as in VOC and Cityscapes, these hold the classes and the others objects or colours.
_PREFERRED = ("masks", "labels", "annotations", "segmentationclass", "labeltrainids", "labelids")
_LOSSLESS_SUFFIXES = (".png", ".gif", ".bmp", ".tif", ".tiff", ".pgm")
_FILES_TO_JUDGE = 3
_FEW_LEVELS = 32


def find_masks(root: Path) -> Pairs:
    """Finds the masks: a series of files that hold few levels, and are named after other files that do not."""
    files = [file.relative_to(root) for file in files_under(root) if file.suffix.lower() in PHOTO_SUFFIXES]
    for sign, series in enumerate(_candidate_series(files)):
        masks = {file for members in series.values() if _are_masks(members, root) for file in members}
        best = min(map(_preference, masks), default=0)
        wanted = [root / file for file in sorted(masks) if _preference(file) == best]
        photos = [root / file for file in files if file not in masks]
        if pairs := pair_by_name(wanted, photos):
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

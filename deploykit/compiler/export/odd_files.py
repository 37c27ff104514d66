"""The pixel check for files that programs read in different ways: transparent, deep and CMYK ones.

How training opened them lies in its loader, which we cannot see. So a difference is a warning, unless the user's own
transform shows how it treats such a file.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from deploykit.common.bundle.measurements import Check
from deploykit.common.datasets.dataset import Dataset
from deploykit.compiler.export.probing import is_plain, opened_photo
from deploykit.compiler.meaning.prepared import PreparedModel
from deploykit.compiler.sources.transforms import as_levels
from deploykit.errors import UsageError
from deploykit.runtime.checks.pixel_stages import PIXEL_LIMIT, Levels
from deploykit.runtime.engines.parity import Stage
from deploykit.runtime.media.levels import as_rgb
from deploykit.spelling import flag

_FILES_LOOKED_AT = 200
_FILES_OF_A_KIND = 4
_TRANSPARENT = "transparent files"
_DEEP = "files of more than 8 bits"
_OTHER_COLOURS = "files in other colour spaces"
_ADVICE = {
    _TRANSPARENT: "their transparent parts are not filled as your transform fills them",
    _DEEP: "deploykit scales their values to 8 bits, where Pillow's convert, which ImageFolder "
    "and timm use, clips them at 255; if training clipped them, save them as 8-bit files",
    _OTHER_COLOURS: "deploykit applies their colour profile, and Pillow's convert does not; "
    "if that matters, save them as RGB",
}


def check_odd_files(model: PreparedModel, datasets: Sequence[Dataset | None]) -> Iterator[Check]:
    """Yields a check for each kind of such file that the data holds. Its worst file counts."""
    limit = PIXEL_LIMIT["cpu"]
    for kind, files in _odd_files(model, datasets).items():
        measured = [each for path, image in files if (each := _distance(model, path, image))]
        if not measured:
            continue
        error, is_certain = max(measured)
        stage = Stage("front end", f"training transform -> cpu front end, on {kind}")
        if error <= limit:
            yield stage.judged("pass", error=error, limit=limit)
        else:
            advice = _ADVICE[kind]
            if kind == _TRANSPARENT:
                advice += "; give " + " or ".join(flag("alpha", ground) for ground in ("white", "black", "drop"))
            yield stage.judged("fail" if is_certain else "warn", advice, error=error, limit=limit)


def _odd_files(model: PreparedModel, datasets: Sequence[Dataset | None]) -> dict[str, list[tuple[Path, Image.Image]]]:
    found: dict[str, list[tuple[Path, Image.Image]]] = {}
    if model.transform is None:
        return found
    for data in filter(None, datasets):
        stride = math.ceil(len(data) / _FILES_LOOKED_AT)
        for source in data.subset(range(0, len(data), stride)):
            if isinstance(source, Path) and (opened := opened_photo(model, source)) and not is_plain(opened[1]):
                own = found.setdefault(_kind_of(opened[1]), [])
                if len(own) < _FILES_OF_A_KIND:
                    own.append((source, opened[1]))
    return found


def _kind_of(image: Image.Image) -> str:
    if image.mode.startswith("I") or image.mode == "F":
        return _DEEP
    return _TRANSPARENT if image.has_transparency_data else _OTHER_COLOURS


def _distance(model: PreparedModel, path: Path, image: Image.Image) -> tuple[float, bool] | None:
    """Returns the front end's mean error in levels of 255, and whether training surely saw the reference."""
    if not (rows := model.reader.read(path)):
        return None
    try:
        reference, is_certain = _reference(model, ImageOps.exif_transpose(image))
    except (OSError, ValueError, UsageError):  # Pillow cannot convert it, so training cannot have read it
        return None
    ours = rows[0][0] if model.spec.frames else rows[0]
    return (float(np.abs(ours - reference).mean()), is_certain) if ours.shape == reference.shape else None


def _reference(model: PreparedModel, image: Image.Image) -> tuple[Levels, bool]:
    assert model.transform is not None
    if _kind_of(image) == _TRANSPARENT:
        if model.has_own_transform:
            with suppress(UsageError):  # it wants RGB, so the loader in front of it converted
                return as_levels(model.transform, image, model.preprocessing, convert=False), True
        image = as_rgb(image, model.preprocessing.alpha)
    return as_levels(model.transform, image, model.preprocessing), False

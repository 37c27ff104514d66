"""Exports and evaluates a list of models, each against the top-1 that it is known to have."""

import json
import logging
import os
import re
import shlex
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from deploykit.common.bundle.reader import Bundle
from deploykit.common.config.recipes import build_recipe
from deploykit.common.datasets.text_rows import SEPARATORS, cells, heading, is_comment, read_lines
from deploykit.compiler.export.steps import run_export
from deploykit.errors import DeploykitError, UsageError, first_line, quoted
from deploykit.spelling import flag

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Case:
    """One line of the list: a model, and the top-1 that it should have, as a fraction."""

    top1: float
    name: str
    recipe: str
    checkpoint: str | None


@dataclass(frozen=True)
class CaseResult:
    name: str
    status: Literal["ok", "off", "failed"]
    expected: float
    top1: float | None = None
    error: str | None = None


def read_cases(path: Path) -> list[Case]:
    """Reads every line before any is run. Files are relative to the list, and a checkpoint of `-` means none."""
    lines = [line for line in read_lines(path) if not is_comment(line)]
    cases = []
    for position, line in enumerate(lines):
        row = _four_cells(line.text)
        if row and position == 0 and heading(row[0]) == "top1":
            continue
        top1 = _parse_top1(row[0]) if row else None
        if top1 is None:
            raise UsageError(
                f"{path}, line {line.number}: expected `top1 name recipe checkpoint`, not {quoted(line.text)}."
            )
        cases.append(_case(path.parent, top1, *row[1:]))
    if not cases:
        raise UsageError(f"{path} holds no `top1 name recipe checkpoint` line.")
    return cases


def _four_cells(text: str) -> list[str]:
    """Splits a line at the first separator that gives four cells, else as a shell would. Returns [] if none does."""
    for separator in SEPARATORS:
        row = cells(text, separator)
        if len(row) == 4:
            return row
    try:
        words = shlex.split(text.replace("\\", "/"))
    except ValueError:
        return []
    return words if len(words) == 4 else []


def _case(folder: Path, top1: float, name: str, recipe: str, checkpoint: str) -> Case:
    if os.path.isfile(folder / recipe):  # noqa: PTH113
        recipe = str(folder / recipe)
    if checkpoint == "-":
        return Case(top1, name, recipe, None)
    if "://" not in checkpoint:
        checkpoint = str(folder / checkpoint)
    return Case(top1, name, recipe, checkpoint)


def _parse_top1(text: str) -> float | None:
    """Reads `0.75`, `0,75`, `75` or `75%` as the fraction 0.75. Returns None for text that is no accuracy."""
    match = re.fullmatch(r"(?P<number>\d*[.,]?\d+)\s*(?P<percent>%?)", text)
    if not match:
        return None
    number = float(match["number"].replace(",", "."))
    if number > 100:
        return None
    if match["percent"] or number > 1:
        return number / 100
    return number


def run_cases(
    cases: Sequence[Case], tolerance: float, flags: Mapping[str, Any], settings: Sequence[str]
) -> Iterator[CaseResult]:
    """Exports each case in turn, and yields whether its top-1 is within `tolerance` of the known one."""
    for position, case in enumerate(cases, 1):
        log.info("[%d/%d] %s", position, len(cases), case.name)
        try:
            top1 = _measure_top1(case, flags, settings)
        except Exception as error:  # whatever one model does, the others still run
            cause = str(error) if isinstance(error, DeploykitError) else f"{type(error).__name__}: {first_line(error)}"
            yield CaseResult(case.name, "failed", case.top1, error=cause)
        else:
            is_near = round(abs(top1 - case.top1), 9) <= tolerance
            yield CaseResult(case.name, "ok" if is_near else "off", case.top1, top1)


def _measure_top1(case: Case, flags: Mapping[str, Any], settings: Sequence[str]) -> float:
    with tempfile.TemporaryDirectory(prefix="deploykit-regress-") as folder:
        own_out = f"out={json.dumps(str(Path(folder, 'bundle')))}"  # last, so that no setting overrides it
        recipe = build_recipe(case.recipe, {**flags, "checkpoint": case.checkpoint}, [*settings, own_out])
        if recipe.val is None:
            raise UsageError(f"The recipe {case.recipe} has no `val`; add one, or pass {flag('val')}.")
        accuracy = Bundle.open(run_export(recipe)).manifest.accuracy
    if accuracy is None or accuracy.top1 is None:
        raise UsageError(f"{recipe.val} has no labels.")
    return accuracy.top1

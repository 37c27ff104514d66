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

from deploykit.bundle.reader import Bundle
from deploykit.config.recipes import build_recipe
from deploykit.datasets.text_rows import SEPARATORS, cells, heading, is_comment, read_lines
from deploykit.errors import DeploykitError, UsageError, first_line, quoted
from deploykit.exporting.steps import run_export

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Case:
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
    cases = []
    for position, line in enumerate(line for line in read_lines(path) if not is_comment(line)):
        rows = [*(cells(line.text, separator) for separator in SEPARATORS), _words(line.text)]
        row = next((row for row in rows if len(row) == 4), None)
        if row and position == 0 and heading(row[0]) == "top1":
            continue
        number = re.fullmatch(r"(\d*[.,]?\d+)\s*(%?)", row[0]) if row else None
        if not row or not number or (top1 := float(number[1].replace(",", "."))) > 100:
            raise UsageError(
                f"{path}, line {line.number}: expected `top1 name recipe checkpoint`, not {quoted(line.text)}."
            )
        _, name, recipe, checkpoint = row
        recipe = str(path.parent / recipe) if os.path.isfile(path.parent / recipe) else recipe  # noqa: PTH113
        located = None if checkpoint == "-" else checkpoint if "://" in checkpoint else str(path.parent / checkpoint)
        cases.append(Case(top1 / 100 if number[2] or top1 > 1 else top1, name, recipe, located))
    if not cases:
        raise UsageError(f"{path} holds no `top1 name recipe checkpoint` line.")
    return cases


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text.replace("\\", "/"))
    except ValueError:
        return []


def run_cases(
    cases: Sequence[Case], tolerance: float, flags: Mapping[str, Any], settings: Sequence[str]
) -> Iterator[CaseResult]:
    for position, case in enumerate(cases, 1):
        log.info("[%d/%d] %s", position, len(cases), case.name)
        try:
            top1 = _top1(case, flags, settings)
        except Exception as error:  # whatever one model does, the others still run
            cause = str(error) if isinstance(error, DeploykitError) else f"{type(error).__name__}: {first_line(error)}"
            yield CaseResult(case.name, "failed", case.top1, error=cause)
        else:
            yield CaseResult(
                case.name, "ok" if round(abs(top1 - case.top1), 9) <= tolerance else "off", case.top1, top1
            )


def _top1(case: Case, flags: Mapping[str, Any], settings: Sequence[str]) -> float:
    with tempfile.TemporaryDirectory(prefix="deploykit-regress-") as folder:
        own_out = f"out={json.dumps(str(Path(folder, 'bundle')))}"  # last, so that no setting overrides it
        recipe = build_recipe(case.recipe, {**flags, "checkpoint": case.checkpoint}, [*settings, own_out])
        if recipe.val is None:
            raise UsageError(f"The recipe {case.recipe} has no `val`; add one, or pass --val.")
        accuracy = Bundle.open(run_export(recipe)).manifest.accuracy
    if accuracy is None or accuracy.top1 is None:
        raise UsageError(f"{recipe.val} has no labels.")
    return accuracy.top1

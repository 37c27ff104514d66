"""Turns pydantic's complaints about a recipe into one sentence that says where the fault was written."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from deploykit.common.config.document import Document
from deploykit.common.config.fields import dotted_key, recipe_fields
from deploykit.errors import UsageError, did_you_mean, quoted

_Problem = Mapping[str, Any]


def explained(error: ValidationError, document: Document) -> UsageError:
    """Returns the error to show for a document that failed validation."""
    problem = _main_problem(error.errors())
    known = list(recipe_fields())
    key = problem["loc"]
    where = document.place_of(key)
    dotted = dotted_key(key)
    if problem["type"] == "extra_forbidden":
        # A right name may also stand in the wrong section.
        misplaced = [name for name in known if name.rpartition(".")[2] == key[-1]]
        hint = f" (did you mean {misplaced[0]!r}?)" if misplaced else did_you_mean(dotted, known)
        return UsageError(f"{where}: unknown key {quoted(dotted)}{hint}.")
    if key == ("version",):
        return UsageError(f"{where}: this deploykit reads recipes of version 1, not {problem['input']!r}; upgrade it.")
    while dotted and dotted not in known:  # pydantic adds the names of a union's members
        dotted = dotted.rpartition(".")[0]
    if problem["type"] == "missing":
        return UsageError(f"{where}: {dotted} is missing, or has too few values.")
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if dotted in ("mean", "std") and problem["type"] == "less_than_equal":
        reason = "it is on a scale of 0 to 1, so divide by 255"
    if isinstance(problem["input"], dict | list):
        return UsageError(f"{where}: {dotted} is wrong: {reason}.")
    return UsageError(f"{where}: {dotted} cannot be {quoted(problem['input'])}: {reason}.")


def _main_problem(problems: Sequence[_Problem]) -> _Problem:
    for problem in problems:
        if problem["type"] == "extra_forbidden":  # an unknown key explains the rest
            return problem
    first_field = problems[0]["loc"][:1]
    of_first_field = [problem for problem in problems if problem["loc"][:1] == first_field]
    return of_first_field[-1]  # of a union's complaints, the last is about the form that was given

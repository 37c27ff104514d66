"""The kinds of value that recipes hold."""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, model_serializer, model_validator

from deploykit.common.config.traits import HoldsPath
from deploykit.common.core.schema import Spec

_DECIMAL = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
_FRACTION = re.compile(rf"({_DECIMAL})\s*/\s*({_DECIMAL})")
DATA_PATH = HoldsPath(unless=re.compile(r"\w{2,}:\w+").fullmatch)  # as in cifar10:train


def fraction_as_number(value: object) -> object:
    """Turns a fraction such as `1.0/255` into a number. Nothing else is evaluated."""
    match = isinstance(value, str) and _FRACTION.fullmatch(value.strip())
    if not match or float(match[2]) == 0:
        return value
    return float(match[1]) / float(match[2])


def _listed(value: object) -> Sequence[object]:
    """Lets one value stand for a list of one, and None for an empty list."""
    if value is None:
        return []
    if isinstance(value, list | tuple):
        return value
    return [value]


def _as_text(value: object) -> object:
    if type(value) is int or isinstance(value, PurePath):  # not isinstance, for which a bool is an int
        return str(value)
    return value


def _rules(value: object) -> object:
    """Makes (old, new) pairs of `OLD=NEW` from the command line, or of a recipe's mapping or list of those."""
    if isinstance(value, dict):
        return list(value.items())
    rules = _listed(value)
    if any(isinstance(rule, str) and "=" not in rule for rule in rules):
        raise ValueError("each rule is OLD=NEW")
    return [rule.rsplit("=", 1) if isinstance(rule, str) else rule for rule in rules]


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"it is not a valid regular expression ({error})") from error
    return pattern


def _square(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value, value]


Number = Annotated[float, BeforeValidator(fraction_as_number), Field(allow_inf_nan=False)]
NonNegative = Annotated[Number, Field(ge=0)]
AboveZero = Annotated[Number, Field(gt=0)]
Share = Annotated[Number, Field(ge=0, le=1)]
Bits = Annotated[int, Field(ge=2, le=8)]
Pattern = Annotated[str, AfterValidator(_compiles)]
Size = Annotated[tuple[PositiveInt, PositiveInt], BeforeValidator(_square)]
Text = Annotated[str, BeforeValidator(_as_text)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(_listed)]
Patterns = Annotated[tuple[Pattern, ...], BeforeValidator(_listed)]
Rules = Annotated[tuple[tuple[str, str], ...], BeforeValidator(_rules)]
Means = Annotated[tuple[Annotated[Number, Field(le=1)], ...], BeforeValidator(_listed)]
Deviations = Annotated[tuple[Annotated[AboveZero, Field(le=2)], ...], BeforeValidator(_listed)]
Argument = Annotated[Any, BeforeValidator(fraction_as_number)]


class NamedStep(Spec):
    """An entry of a list that names one of the subclass's fields, with its arguments below it or without any."""

    @model_validator(mode="before")
    @classmethod
    def _one_operator(cls, value: Any) -> Any:
        named = {value: None} if isinstance(value, str) else value
        if not isinstance(named, dict) or len(named) != 1:
            raise ValueError("each entry is one operator, with its arguments indented below it")
        return {name: arguments or {} for name, arguments in named.items()}

    @property
    def name(self) -> str:
        return next(iter(self.model_fields_set))

    @property
    def arguments(self) -> object:
        return getattr(self, self.name)

    @model_serializer
    def _as_written(self) -> dict[str, object]:
        return {self.name: self.arguments}

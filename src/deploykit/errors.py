"""The errors that users see. Each message gives the cause and, where there is one, the remedy."""

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

# OpenVINO puts a line for each of its layers before the cause.
_ONLY_A_PLACE = re.compile(r"(Exception from|Check '.*' failed at) \S+:\d+:")


class DeploykitError(Exception):
    """Base of every error that deploykit raises on purpose."""

    exit_code = 1


class UsageError(DeploykitError):
    """An argument, flag or recipe is wrong."""

    exit_code = 2


class GateError(DeploykitError):
    """An accuracy or parity check failed."""

    exit_code = 3


class BundleError(DeploykitError):
    """A bundle is missing, damaged or of a newer format."""


class ModelError(DeploykitError):
    """A model or its weights cannot be loaded or captured."""


class UnavailableError(DeploykitError):
    """A runtime, front end or device cannot be used on this machine or with this bundle."""


class InputError(DeploykitError):
    """One photo or video cannot be read. `input` names it and `reason` says why."""

    def __init__(self, input: str, reason: str) -> None:
        super().__init__(input, reason)
        self.input = input
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.input}: {self.reason}"

    def to_dict(self) -> dict[str, object]:
        """The line that `predict --format jsonl` prints for this input."""
        return {"input": self.input, "error": self.reason}


def first_line(error: BaseException) -> str:
    """A library's error, cut to what fits inside one of our sentences."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    lines = [line for line in lines if not _ONLY_A_PLACE.fullmatch(line)] or lines
    return lines[0].rstrip(".") if lines else type(error).__name__


@contextmanager
def explaining(failure: str) -> Iterator[None]:
    """Makes one sentence of a runtime's or a front end's clause, or of whatever its library raised."""
    try:
        yield
    except UnavailableError as error:
        raise UnavailableError(f"{failure}: {error}.") from error
    except DeploykitError:
        raise
    except Exception as error:
        raise UnavailableError(f"{failure}: {first_line(error)}.") from error


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A clause that suggests the nearest choice, or nothing when none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" (did you mean {nearest[0]!r}?)" if nearest else ""


def some(names: Iterable[object], limit: int = 4) -> str:
    """The first few names and a count of the rest."""
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest

"""The errors that users see. Each message gives the cause and, where there is one, the remedy."""

import difflib
import errno
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import takewhile

# OpenVINO puts a line for each of its layers before the cause.
_ONLY_A_PLACE = re.compile(r"(Exception from|Check '.*' failed at) \S+:\d+:")

_LONGEST_MESSAGE = 2000
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_CANNOT_WRITE = (*_NO_ROOM, errno.EROFS)


class DeploykitError(Exception):
    """Base of every error that deploykit raises on purpose."""

    exit_code = 1

    def __str__(self) -> str:
        return shortened(super().__str__(), _LONGEST_MESSAGE)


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
        return f"{shortened(self.input, _LONGEST_MESSAGE)}: {self.reason}"

    def to_dict(self) -> dict[str, object]:
        """The line that `predict --format jsonl` prints for this input."""
        return {"input": self.input, "error": self.reason}


class WriteError(DeploykitError, OSError):
    """A file cannot be written, as on a full disk."""

    def __init__(self, message: str, number: int | None = None) -> None:
        super().__init__(message)
        self.errno = number


@contextmanager
def writing(path: object, advice: str = "") -> Iterator[None]:
    """Names the path in an error of the system, which does not when a disk fills up. The outermost use decides."""
    try:
        yield
    except OSError as error:
        if error.errno not in _CANNOT_WRITE:
            raise
        remedy = "free some space" if error.errno in _NO_ROOM else "choose a place that may be written"
        message = f"Cannot write {path}: {os.strerror(error.errno)}; {remedy}{advice and f', and {advice}'}."
        raise WriteError(message, error.errno) from error


def shortened(text: str, most: int) -> str:
    """Without its middle, if it is too long. A message has its cause at the start and its advice at the end."""
    return text if len(text) <= most else f"{text[: most // 2]} ... {text[-most // 2 :]}"


def quoted(value: object) -> str:
    """A user's value, as a message shows it."""
    return shortened(repr(value), 120)


def first_line(error: BaseException) -> str:
    """A library's error, cut to what fits inside one of our sentences."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    lines = [line for line in lines if not _ONLY_A_PLACE.fullmatch(line)] or lines
    if not lines:
        return type(error).__name__
    # A line that ends in a colon only announces the cause.
    announcing = sum(1 for _ in takewhile(lambda line: line.endswith(":"), lines))
    return shortened(" ".join(lines[: announcing + 1]).rstrip("."), 400)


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
    nearest = difflib.get_close_matches(word[:200], list(choices), n=1)
    return f" (did you mean {nearest[0]!r}?)" if nearest else ""


def some(names: Iterable[object], limit: int = 4) -> str:
    """The first few names and a count of the rest."""
    listed = [shortened(str(name), 200) for name in names]
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest

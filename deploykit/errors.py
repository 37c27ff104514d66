"""The errors that users see. Each message gives the cause and, where there is one, the remedy."""

import difflib
import errno
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from deploykit.redaction import without_secrets

# OpenVINO puts a line for each of its layers before the cause.
_ONLY_A_PLACE = re.compile(r"(Exception from|Check '.*' failed at) \S+:\d+:")

_LONGEST_MESSAGE = 2000
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_CANNOT_WRITE = (*_NO_ROOM, errno.EROFS)


class DeploykitError(Exception):
    """The base of every error that deploykit raises on purpose.

    Attributes:
        exit_code: The command line's exit status after this error.
    """

    exit_code = 1
    example = ""
    """Code of ours that ends the message, on lines of its own."""

    def __str__(self) -> str:
        return shortened(without_secrets(super().__str__()), _LONGEST_MESSAGE) + self.example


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
    """One photo or video cannot be read, or the network's output for it is not finite.

    Attributes:
        input: As in `Result`.
        reason: What is wrong with the input, as a clause.
    """

    def __init__(self, input: str, reason: str) -> None:
        self.input: str = without_secrets(input)
        super().__init__(self.input, reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"{shortened(self.input, _LONGEST_MESSAGE)}: {self.reason}"

    def to_dict(self) -> dict[str, object]:
        """Returns its line of `predict --format jsonl`."""
        return {"input": self.input, "error": self.reason}


def without_frames(error: InputError) -> InputError:
    """Readies a caught error to be returned as an input's outcome.

    A traceback holds the variables of every caller, and so the bytes and pixels of the error's whole batch.
    """
    link: BaseException | None = error
    while link is not None:
        link.__traceback__ = None
        link.__context__ = None
        link = link.__cause__
    return error


class WriteError(DeploykitError, OSError):
    """A file cannot be written, as on a full disk."""

    def __init__(self, message: str, number: int | None = None) -> None:
        super().__init__(message)
        self.errno = number


@contextmanager
def writing(path: object, advice: str = "") -> Iterator[None]:
    """Turns the error of a full or read-only disk into a WriteError that names the path, as the system's does not.

    Where uses are nested, the outermost one words the message.
    """
    try:
        yield
    except OSError as error:
        if error.errno not in _CANNOT_WRITE:
            raise
        remedy = "free some space" if error.errno in _NO_ROOM else "choose a place that may be written"
        if advice:
            remedy += f", and {advice}"
        raise WriteError(f"Cannot write {path}: {os.strerror(error.errno)}; {remedy}.", error.errno) from error


def shortened(text: str, max_length: int) -> str:
    """Cuts the middle out of a text that is too long, since a message starts with its cause and ends with advice."""
    if len(text) <= max_length:
        return text
    return f"{text[: max_length // 2]} ... {text[-max_length // 2 :]}"


def quoted(value: object) -> str:
    """Returns a user's value as a message shows it: its `repr`, shortened."""
    return shortened(without_secrets(repr(value)), 120)


def first_line(error: BaseException) -> str:
    """Returns the cause from a library's error, cut to what fits inside one of our sentences."""
    lines = [line.strip() for line in without_secrets(str(error)).splitlines() if line.strip()]
    if not lines:
        return type(error).__name__
    informative = [line for line in lines if not _ONLY_A_PLACE.fullmatch(line)]
    kept = []
    for line in informative or lines:
        kept.append(line)
        if not line.endswith(":"):  # a line that ends in a colon only announces the cause
            break
    return shortened(" ".join(kept).rstrip("."), 400)


@contextmanager
def explaining(failure: str) -> Iterator[None]:
    """Raises UnavailableError("<failure>: <cause>.") where a runtime, a front end or its library fails.

    Our other errors are whole sentences already, and pass through unchanged.
    """
    try:
        yield
    except UnavailableError as error:
        raise UnavailableError(f"{failure}: {error}.") from error
    except DeploykitError:
        raise
    except Exception as error:
        raise UnavailableError(f"{failure}: {first_line(error)}.") from error


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Suggests the nearest choice in a clause, which is empty when none is near."""
    nearest = difflib.get_close_matches(word[:200], list(choices), n=1)
    return f" (did you mean {nearest[0]!r}?)" if nearest else ""


def join_first(names: Iterable[object], limit: int = 4) -> str:
    """Lists the first `limit` names and counts the rest, as in "a, b and 3 more"."""
    listed = [shortened(str(name), 200) for name in names]
    text = ", ".join(listed[:limit])
    if len(listed) > limit:
        text += f" and {len(listed) - limit} more"
    return text

"""A process made by `fork` has its parent's memory but none of its threads, so some libraries hang in it for good."""

import ctypes
import os

from deploykit.errors import UnavailableError

_first_users: dict[str, int] = {}


def claim(library: str) -> None:
    """Notes that this process starts a library's threads. Raises UnavailableError if its parent had done so."""
    if _first_users.setdefault(library, os.getpid()) != os.getpid():
        raise UnavailableError(
            "it would hang, since this process was forked from one that had used it; "
            'start workers with the "spawn" method, or make Predictors only inside them'
        )


def keep_for_ever(inherited: object) -> None:
    """Never frees an object, not even at exit: its destructor would wait for threads that this process lacks."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))

"""Notes each SIGHUP, which would otherwise end the process, until the server is ready to act on it."""

import signal

_received: list[int] = []


def note_hangups() -> None:
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, lambda number, _: _received.append(number))


def take_hangup() -> bool:
    """Returns whether a SIGHUP has come since the last call."""
    count = len(_received)
    del _received[:count]  # one that comes meanwhile stays
    return count > 0

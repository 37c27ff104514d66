"""Notes each SIGHUP, which would otherwise end the process, until the server is ready to act on it."""

import signal

_received = False


def note_hangups() -> None:
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, _note)


def take_hangup() -> bool:
    """Returns whether a SIGHUP has come since the last call."""
    global _received
    if not _received:
        return False
    _received = False
    return True


def _note(*_: object) -> None:
    global _received
    _received = True

"""Names a setting in a message as the user types it: as a keyword in Python, and as a flag on the command line."""

import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager

_on_command_line = False


@contextmanager
def on_command_line() -> Iterator[None]:
    """Spells settings as flags, in every thread."""
    global _on_command_line
    before, _on_command_line = _on_command_line, True
    try:
        yield
    finally:
        _on_command_line = before


def flag(name: str, value: object = None, like: str = "") -> str:
    """Spells `flag("quant", "ptq")` as `--quant ptq` or `quant="ptq"`.

    True turns a switch on. `like` stands for values of the user's choice, as in "R G B".
    """
    if _on_command_line:
        values = value if isinstance(value, tuple) else () if value is None or value is True else (value,)
        return " ".join(["--" + name.replace("_", "-"), *(shlex.quote(str(each)) for each in values), *like.split()])
    if like:
        return f"`{name}=({', '.join(like.split())})`" if " " in like else f"`{name}={like}`"
    if value is None:
        return f"`{name}`"
    return f"`{name}={json.dumps(value) if isinstance(value, str) else value}`"


def override(*assignments: str) -> str:
    """Spells `override("gate.kept=0.9")` as `--set gate.kept=0.9` or `set=["gate.kept=0.9"]`."""
    if _on_command_line:
        return " ".join(f"--set {each}" for each in assignments)
    return f"`set={json.dumps(assignments)}`"


def spelt(*, command_line: str, python: str) -> str:
    """Picks one of two remedies that differ by more than a setting's spelling."""
    return command_line if _on_command_line else python

"""Points at the line of a model's own source where it failed."""

import sysconfig
import traceback
from pathlib import Path

import torch


def offending_line(error: BaseException) -> str:
    """Names the innermost line of the model's own code in a traceback, as a clause. It is empty if there is none."""
    if isinstance(error, SyntaxError):
        return ""  # its message has the line
    return innermost_line(traceback.extract_tb(error.__traceback__))


def innermost_line(stack: traceback.StackSummary) -> str:
    """Names the innermost line of the model's own code in a stack, as `offending_line` does."""
    foreign = (Path(torch.__file__).parent, Path(__file__).parents[2])
    for frame in reversed(stack):
        path = Path(frame.filename)
        standard = path.is_relative_to(sysconfig.get_path("stdlib")) and "site-packages" not in path.parts
        if frame.line and not standard and not any(path.is_relative_to(folder) for folder in foreign):
            return f" at {path}, line {frame.lineno} (`{frame.line}`)"
    return ""

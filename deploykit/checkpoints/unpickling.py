"""Reads what `torch.save` wrote, without running the code that a pickle can carry."""

import enum
import pickle
import re
import sys
import tarfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from deploykit.errors import ModelError

_MOST_CLASSES = 64
# Values that are rebuilt by a call. They hold no weights, so the call is left out.
_PLAIN_VALUES = re.compile(r"(pathlib|datetime|collections|fractions|decimal)\..+|(builtins\.)?(range|slice|frozenset)")


class RunsCodeError(ModelError):
    """The file may be sound, but only the full unpickler reads it."""


def load_inertly(path: Path, name: str, is_torch: bool) -> object:
    """torch's restricted unpickler, in which each class that it does not know stands for a dict of its arguments."""
    allowed = [*_numpy_globals(), torch.torch_version.TorchVersion]
    for _ in range(_MOST_CLASSES):
        try:
            with torch.serialization.safe_globals(allowed), path.open("rb") as file:
                return torch.load(file, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError) as error:
            message = str(error)
            if unknown := re.search(r"GLOBAL (\S+) was not an allowed global", message):
                for full_name in (unknown[1], f"builtins.{unknown[1]}"):  # the message leaves this module out
                    allowed.append((_stand_in(unknown[1], name), full_name))
                continue
            if "not in the zipfile format" in message and (is_torch or tarfile.is_tarfile(path)):
                raise RunsCodeError(
                    f"{name} has the format of PyTorch before 1.6, which PyTorch {torch.__version__} reads only with "
                    "the full unpickler, and that can run code; if you trust the file, pass --allow-pickle."
                ) from error
            if not (is_torch or "legacy .tar" in message) or "weights_only" not in message:
                raise
            blocked = re.search(r"GLOBAL (\S+) whose module", message)
            raise _refusal(name, f"call {blocked[1]}" if blocked else "need the full unpickler") from error
    raise _refusal(name, "need the full unpickler")


def _refusal(name: str, what: str) -> RunsCodeError:
    return RunsCodeError(f"Reading {name} would {what}, which can run code; if you trust it, pass --allow-pickle.")


def _stand_in(qualified: str, checkpoint: str) -> type:
    """An object that a pickle only creates, such as a namedtuple, is data. A call with arguments is refused."""

    def create(cls: type, *arguments: object) -> object:
        inert: Any = OrderedDict(enumerate(arguments))
        inert.pickled_as = qualified
        return inert

    def call(cls: type, *arguments: object) -> object:
        if arguments and not _is_plain_value(qualified):
            raise _refusal(checkpoint, f"call {qualified}")
        return create(cls)

    callable_class = type("StandInType", (type,), {"__call__": call})
    stand_in: type = callable_class("StandIn", (), {"__new__": create})
    return stand_in


def _is_plain_value(qualified: str) -> bool:
    """An enum is known only if its module is loaded already, since importing one would run it."""
    module, _, name = qualified.rpartition(".")
    known = vars(sys.modules[module]).get(name) if sys.modules.get(module) else None
    return _PLAIN_VALUES.fullmatch(qualified) is not None or isinstance(known, enum.EnumMeta)


def _numpy_globals() -> list[Any]:
    """Scalars and plain arrays, under the names of NumPy 1 and 2."""
    builders = (np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0])
    named = [
        (f, f"numpy.{core}.multiarray.{f.__name__}") for f in builders if callable(f) for core in ("core", "_core")
    ]
    return [*named, np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdSU"}]

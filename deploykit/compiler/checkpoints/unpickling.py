"""Reads what `torch.save` wrote: without running the code that a pickle can carry, or with the user's leave."""

import enum
import logging
import pickle
import re
import sys
import tarfile
from collections import OrderedDict
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from deploykit.errors import ModelError, first_line, join_first
from deploykit.spelling import flag

log = logging.getLogger(__name__)

_MOST_CLASSES = 64
# Values that are rebuilt by a call. They hold no weights, so the call is left out.
_PLAIN_VALUES = re.compile(r"(pathlib|datetime|collections|fractions|decimal)\..+|(builtins\.)?(range|slice|frozenset)")


class RunsCodeError(ModelError):
    """The file may be sound, but only the full unpickler reads it."""


def load_inertly(path: Path, name: str, is_torch: bool) -> object:
    """Loads a file with torch's restricted unpickler, in which each unknown class becomes a dict of its arguments.

    torch names one unknown class at each attempt, so the file is read again for each. Its error is taken as damage
    unless the file `is_torch`, which means that it starts as a zip or a pickle does.
    """
    allowed = [*_numpy_globals(), torch.torch_version.TorchVersion, (_deque_as_list, "collections.deque")]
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
                raise _refusal(name, "need the full unpickler for the format of PyTorch before 1.6") from error
            is_checkpoint = is_torch or "legacy .tar" in message
            if not is_checkpoint or "weights_only" not in message:
                raise
            blocked = re.search(r"GLOBAL (\S+) whose module", message)
            raise _refusal(name, f"call {blocked[1]}" if blocked else "need the full unpickler") from error
    raise _refusal(name, "need the full unpickler")


def load_fully(path: Path, name: str) -> object:
    """Loads a file with the full unpickler, which runs its code. A class that cannot be imported gets a stand-in."""
    missing: set[str] = set()

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, attribute: str) -> Any:
            try:
                return super().find_class(module, attribute)
            except (ImportError, AttributeError):
                missing.add(f"{module}.{attribute}")
                return type(attribute, (_AnyModule,), {})

    pickler = SimpleNamespace(__name__="pickle", Unpickler=Unpickler, load=pickle.load)
    try:
        with path.open("rb") as file:
            content = torch.load(file, map_location="cpu", pickle_module=pickler, weights_only=False)
    except Exception as error:
        if not missing:
            raise
        raise RunsCodeError(
            f"{name} needs {join_first(sorted(missing))}, which cannot be imported here ({first_line(error)}); "
            "run from the folder that holds that code, or save model.state_dict() where the model was trained."
        ) from error
    if missing:
        log.info("Only the tensors of %s are read, since %s cannot be imported.", name, join_first(sorted(missing)))
    return content


class _AnyModule(nn.Module):
    """Takes the place of a class that is missing. As a module, it still gives its tensors by name."""

    def __new__(cls, *_: object, **__: object) -> "_AnyModule":
        module = super().__new__(cls)
        nn.Module.__init__(module)
        return module

    def __init__(self, *_: object, **__: object) -> None:
        pass


def _deque_as_list(items: Iterable[object] = (), maxlen: int | None = None) -> list[object]:
    """Stands for `deque`. A pickle fills one by appending, which the restricted unpickler does only to a list."""
    return list(items)


def _refusal(name: str, what: str) -> RunsCodeError:
    return RunsCodeError(
        f"Reading {name} would {what}, which can run code; if you trust it, pass {flag('allow_pickle', True)}."
    )


def _stand_in(qualified: str, checkpoint: str) -> type:
    """Makes a harmless class to take the place of the one named `qualified`.

    An object that a pickle only creates, such as a namedtuple, is data. A call with arguments is refused.
    """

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
    """Tells whether a class is an enum or one of `_PLAIN_VALUES`."""
    if _PLAIN_VALUES.fullmatch(qualified):
        return True
    module_name, _, name = qualified.rpartition(".")
    # An enum is known only if its module is loaded already, since importing one would run it.
    module = sys.modules.get(module_name)
    return module is not None and isinstance(vars(module).get(name), enum.EnumMeta)


def _numpy_globals() -> list[Any]:
    """Returns what rebuilds NumPy's scalars and plain arrays, under the names of NumPy 1 and 2."""
    allowed: list[Any] = [np.ndarray, np.dtype]
    allowed.extend({type(np.dtype(code)) for code in "?bBhHiIlLqQefdSU"})
    for example in (np.float64(0), np.zeros(0)):
        rebuild: Any = example.__reduce__()[0]
        for core in ("core", "_core"):
            allowed.append((rebuild, f"numpy.{core}.multiarray.{rebuild.__name__}"))
    return allowed

"""Loads the libraries behind runtimes and front ends: with a remedy, without telemetry, and safely after a fork."""

import ctypes
import os
import sys
import threading
from functools import cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from deploykit.errors import UnavailableError, first_line

EXPORTING_PACKAGES = (
    *("h5py", "huggingface-hub", "onnx", "onnx-ir", "onnxscript", "pyyaml", "requests", "safetensors"),
    *("scikit-learn", "tensorboard", "timm", "torch", "torchvision", "urllib3"),
)
"""The packages that an install for serving leaves out."""
_PACKAGE_NAMES = {"yaml": "pyyaml", "sklearn": "scikit-learn", "PIL": "pillow"}
_CONVERTER = "openvino.tools.ovc"
_lock = threading.RLock()
_first_users: dict[str, int] = {}


def install_command(module: str | None) -> str:
    """Returns the command that installs a missing module.

    It names the packages, so that it works however deploykit was installed.
    """
    top = (module or "").partition(".")[0]
    package = _PACKAGE_NAMES.get(top, top.replace("_", "-"))
    if package in EXPORTING_PACKAGES:
        return f"pip install {' '.join(EXPORTING_PACKAGES)}"
    return f"pip install {package}"


def import_library(module: str, install: str) -> Any:
    """Imports a module, or raises UnavailableError with the command `install` as the remedy."""
    try:
        return import_module(module)
    except (ImportError, OSError) as error:
        raise UnavailableError(f"{module} cannot be imported ({first_line(error)}); run `{install}`") from error


def import_openvino() -> Any:
    """Imports OpenVINO without its optional model converter, which reports usage as it is imported."""
    with _lock:
        if "openvino" in sys.modules:
            return import_library("openvino", "pip install openvino")
        sys.modules[_CONVERTER] = None  # type: ignore[assignment]
        try:
            openvino = import_library("openvino", "pip install openvino")
        finally:
            del sys.modules[_CONVERTER]
        openvino.__getattr__ = _converter_on_demand
        return openvino


def openvino_core() -> Any:
    """Returns the one OpenVINO Core that this process keeps for its whole life.

    Each Core swaps in a signal stack of its own, and at its end frees it and puts back the one that it found. Once two
    have ended oldest first, that is freed memory, and the next signal kills the process.
    """
    with _lock:
        return _only_core()


@cache
def _only_core() -> Any:
    core = import_openvino().Core()
    keep_for_ever(core)
    return core


def _converter_on_demand(name: str) -> Any:
    """Keeps `openvino.convert_model` working for the program that we are part of."""
    if name != "convert_model":
        raise AttributeError(f"module 'openvino' has no attribute {name!r}")
    return import_module(_CONVERTER).convert_model


def import_torchscript() -> Any:
    """Returns `trace`, `script`, `freeze`, `save` and `load`, which torch 2.16 still has but hides from `torch.jit`."""
    try:
        tracing = import_module("torch.jit._trace")
        scripting = import_module("torch.jit._script")
        files = import_module("torch.jit._serialization")
        freeze = import_module("torch.jit._freeze").freeze
        return SimpleNamespace(
            trace=tracing.trace, script=scripting.script, freeze=freeze, save=files.save, load=files.load
        )
    except (ImportError, AttributeError) as error:
        raise UnavailableError("this torch has no TorchScript; torch 2.16 and older do") from error


def import_onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read once, as the library loads
    onnxruntime = import_library("onnxruntime", "pip install onnxruntime")
    onnxruntime.disable_telemetry_events()
    return onnxruntime


def claim(library: str) -> None:
    """Notes that this process starts a library's threads. Raises UnavailableError if its parent had done so.

    A process made by `fork` has its parent's memory but none of its threads, so some libraries hang in it for good.
    """
    if _first_users.setdefault(library, os.getpid()) != os.getpid():
        raise UnavailableError(
            "it would hang, since this process was forked from one that had used it; "
            'start workers with the "spawn" method, or make Predictors only inside them'
        )


def keep_for_ever(inherited: object) -> None:
    """Keeps an object from being freed, even at exit: its destructor would wait for threads that a fork lacks."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))

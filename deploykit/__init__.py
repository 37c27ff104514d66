"""From a PyTorch vision checkpoint to a fast, checked deployment.

The names in `__all__` are the public API. Every other module is private and may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from deploykit.core.limits import Limits
from deploykit.errors import (
    BundleError,
    DeploykitError,
    GateError,
    InputError,
    ModelError,
    UnavailableError,
    UsageError,
)
from deploykit.results import Prediction, Result
from deploykit.version import __version__

if TYPE_CHECKING:
    from deploykit.exporting import export
    from deploykit.predictor import Predictor

__all__ = [
    "BundleError",
    "DeploykitError",
    "GateError",
    "InputError",
    "Limits",
    "ModelError",
    "Prediction",
    "Predictor",
    "Result",
    "UnavailableError",
    "UsageError",
    "__version__",
    "export",
]

# Imported on first use: `export` pulls in torch, which a serving host does not have.
_LAZY = {"export": "exporting", "Predictor": "predictor"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'deploykit' has no attribute {name!r}")
    return getattr(import_module(f"deploykit.{_LAZY[name]}"), name)

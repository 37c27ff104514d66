"""From a PyTorch vision checkpoint to a fast, checked deployment.

The names in `__all__` are the public API. Every other module is private and may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from deploykit.common.core.limits import Limits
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
    from deploykit.api.benchmark import bench
    from deploykit.api.evaluation import Evaluation, evaluate
    from deploykit.api.export import export
    from deploykit.api.packing import PackedBundle, pack
    from deploykit.api.qat import prepare_qat
    from deploykit.api.training import train
    from deploykit.api.verification import Verification, verify
    from deploykit.compiler.sources.graph_files.reading import load_graph
    from deploykit.compiler.training.train import TrainingResult
    from deploykit.predictor import Predictor
    from deploykit.runtime.bench.bench import Benchmark

__all__ = [
    "Benchmark",
    "BundleError",
    "DeploykitError",
    "Evaluation",
    "GateError",
    "InputError",
    "Limits",
    "ModelError",
    "PackedBundle",
    "Prediction",
    "Predictor",
    "Result",
    "TrainingResult",
    "UnavailableError",
    "UsageError",
    "Verification",
    "__version__",
    "bench",
    "evaluate",
    "export",
    "load_graph",
    "pack",
    "prepare_qat",
    "train",
    "verify",
]

# Imported on first use: some pull in torch, which a serving host does not have.
_LAZY = {
    "Benchmark": "runtime.bench.bench",
    "Evaluation": "api.evaluation",
    "PackedBundle": "api.packing",
    "Predictor": "predictor",
    "TrainingResult": "compiler.training.train",
    "Verification": "api.verification",
    "bench": "api.benchmark",
    "evaluate": "api.evaluation",
    "export": "api.export",
    "load_graph": "compiler.sources.graph_files.reading",
    "pack": "api.packing",
    "prepare_qat": "api.qat",
    "train": "api.training",
    "verify": "api.verification",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'deploykit' has no attribute {name!r}")
    return getattr(import_module(f"deploykit.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

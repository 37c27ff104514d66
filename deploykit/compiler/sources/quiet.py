"""Keeps the libraries that trace and convert graphs from printing."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from io import StringIO

# torch.jit reads every attribute of a module, and transformers warns when its unused `loss_function` is read.
_NOISY_LOGGERS = ("torch", "torch.onnx", "torch.export", "onnxscript", "onnx_ir", "transformers")


@contextmanager
def silenced(*names: str) -> Iterator[None]:
    """Holds back what the loggers of these names would say."""
    loggers = [logging.getLogger(name) for name in names]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


@contextmanager
def quietly() -> Iterator[None]:
    """Silences torch's tracers, which warn about their own internals and print whole graphs when they fail."""
    with silenced(*_NOISY_LOGGERS), warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
        yield

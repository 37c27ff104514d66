"""The public way from inputs to top-k."""

import math
import os
import weakref
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from deploykit.bundle.reader import Bundle
from deploykit.core.limits import Limits
from deploykit.core.outputs import Logits
from deploykit.errors import InputError, UsageError
from deploykit.host.forks import keep_for_ever
from deploykit.inference.cascade import Pipeline
from deploykit.inference.streaming import is_at_rest
from deploykit.inference.workers import CLOSED, Workers
from deploykit.media.cpu import CpuFrontEnd
from deploykit.media.source import Source, name_of
from deploykit.results import Result


@dataclass(frozen=True)
class _Arguments:
    """All that it takes to open the same Predictor in another process."""

    bundle: Bundle
    runtime: str
    frontend: str
    device: str
    precision: str
    limits: Limits


class Predictor:
    """Classifies photos and videos with a bundle.

    It is safe to share between threads. In another process, after pickling or `fork`, it opens its bundle anew.
    """

    def __init__(
        self,
        bundle: str | os.PathLike[str],
        *,
        runtime: str = "auto",
        frontend: str = "auto",
        device: str = "auto",
        precision: str = "auto",
        limits: Limits | None = None,
    ) -> None:
        if not isinstance(bundle, str | os.PathLike):
            raise UsageError(f"The bundle must be the path of a folder, not a {type(bundle).__name__}.")
        opened = Bundle.open(bundle)
        opened = replace(opened, folder=opened.folder.absolute())
        self._arguments = _Arguments(opened, runtime, frontend, device, precision, limits or Limits())
        self._closed = False
        self._open()

    def _open(self) -> Workers:
        given = self._arguments
        pipeline = Pipeline.open(
            given.bundle, given.runtime, given.frontend, given.device, given.precision, given.limits
        )
        self.model: str = pipeline.manifest.model.name
        self.labels: tuple[str, ...] = pipeline.manifest.classes.labels
        self.runtime: str = pipeline.engine.name
        self.device: str = str(pipeline.engine.device)
        self.precision: str = pipeline.engine.precision
        self.frontend: str = pipeline.frontend.name
        self.clip_frames: int | None = pipeline.manifest.input.frames
        self._workers: Workers | None = (workers := Workers(pipeline))
        _OPEN_PREDICTORS.add(self)
        return workers

    def predict(self, input: Source, topk: int = 5) -> Result:
        """Classifies a path, encoded bytes, a PIL image or a uint8 RGB array. Raises InputError for a bad one."""
        (outcome,) = self._opened().classify([input], _checked(topk))
        if isinstance(outcome, InputError):
            raise outcome
        return outcome

    def predict_many(self, inputs: Iterable[Source], topk: int = 5) -> Iterator[Result | InputError]:
        """Streams one outcome for each input, in order and in bounded memory. A bad input yields its error.

        Anything but a list or a tuple is drawn from on another thread, and each input is copied as it is drawn. So
        a generator may refill one array, be slow, or wait for an answer before it yields again.
        """
        try:
            if isinstance(inputs, str | bytes | os.PathLike):
                raise TypeError
            drawn = inputs if is_at_rest(inputs) else iter(inputs)
        except TypeError:
            raise UsageError("predict_many takes several inputs; for one, call predict or put it in a list.") from None
        return self._opened().stream(drawn, _checked(topk))

    def predict_timeline(self, input: Source, window: float, topk: int = 5) -> Iterator[Result]:
        """Streams a result for each `window` seconds of a video. Raises InputError where it turns out bad."""
        if not isinstance(window, Real) or not 0 < float(window) < math.inf:
            raise UsageError(f"The window must be a number of seconds above 0, not {window!r}.")
        return self._timeline(input, float(window), _checked(topk))

    def logits(self, batch: NDArray[Any]) -> Logits:
        """The network's raw outputs for uint8 images (NHWC) or clips (NTHWC) that are already at its input size."""
        return self._opened().pipeline.engine.run(np.asarray(batch))

    def close(self) -> None:
        """Finishes the work in flight, then frees the threads and the engine."""
        self._close(cancel=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._close(cancel=kind is not None)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_workers": None}

    def _close(self, cancel: bool) -> None:
        workers, self._workers, self._closed = self._workers, None, True
        if workers:
            workers.close(cancel)

    def _opened(self) -> Workers:
        if self._closed:
            raise UsageError(CLOSED)
        return self._workers or self._open()

    def _timeline(self, source: Source, seconds: float, topk: int) -> Iterator[Result]:
        pipeline = self._opened().pipeline
        reader = CpuFrontEnd.like(pipeline.frontend)  # DALI would take the whole file again for each window
        with closing(reader.windows(source, seconds)) as windows:
            for span, rows, frames in windows:
                outcome = pipeline.averaged(source, pipeline.engine.run(np.stack(rows)), frames)
                if isinstance(outcome, InputError):
                    raise outcome
                result = pipeline.result(name_of(source), outcome, topk)
                yield replace(result, start=span.start, end=span.end) if span else result


def _checked(topk: int) -> int:
    if not isinstance(topk, Integral):
        raise UsageError(f"topk must be a whole number, not {topk!r}.")
    if topk < 1:
        raise UsageError(f"topk must be at least 1, not {topk}.")
    return int(topk)


_OPEN_PREDICTORS: weakref.WeakSet[Predictor] = weakref.WeakSet()


def _set_inherited_workers_aside() -> None:
    for predictor in _OPEN_PREDICTORS:
        keep_for_ever(predictor._workers)
        predictor._workers = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_set_inherited_workers_aside)

"""The public way from inputs to top-k."""

import math
import os
import weakref
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from deploykit.bundle.reader import Bundle
from deploykit.core.limits import Limits
from deploykit.core.outputs import LOGITS, Outputs
from deploykit.core.tensors import is_tensor
from deploykit.errors import InputError, UsageError, naming_keywords
from deploykit.host.forks import keep_for_ever
from deploykit.inference.cascade import Cascade, answers_or_none
from deploykit.inference.streaming import AtRest, is_at_rest
from deploykit.inference.workers import CLOSED, Workers
from deploykit.media.cpu import CpuFrontEnd
from deploykit.media.python_objects import Input, as_source, is_open_file, is_stream
from deploykit.media.source import Read, Source, name_of
from deploykit.results import Result

if TYPE_CHECKING:
    from deploykit.media.stretches import Span

_ONE_INPUT = "predict_many takes several inputs; for one, call predict or put it in a list."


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
    """Runs a bundle on photos and videos.

    It is safe to share between threads. In another process, after pickling or `fork`, it opens its bundle anew.

    Args:
        bundle: the folder that `export` wrote.
        runtime: the library that runs the network, such as `openvino` or `tensorrt`. `auto` takes the fastest that
            works on this machine.
        frontend: what decodes and resizes: `cpu`, `dali` or `auto`.
        device: `cpu`, `cuda`, `cuda:N` or `auto`.
        precision: `int8`, `float16`, `float32`, or `auto` for the fastest that the bundle holds.
        limits: the largest inputs that are decoded.
        threshold: the least score of a yes, a tag or a box, in place of the bundle's.
        keyframes: for a video, take the keyframe nearest to each sampled frame, which is far quicker to decode.

    Attributes:
        model: the name of the network.
        task: `classification`, `binary`, `multilabel`, `embedding`, `detection` or `segmentation`.
        labels: the name of each class. A model that gives embeddings has none.
        runtime, frontend, device, precision: what was chosen.
        clip_frames: for a model that takes clips, their length; otherwise None.

    Raises:
        BundleError: the bundle is missing, damaged or of a newer format.
        UnavailableError: the runtime, front end or device cannot be used here.
        GateError: the runtime gives wrong answers for this bundle on this machine.

    Example:
        >>> with Predictor("bundle") as predictor:
        ...     best = predictor.predict("photo.jpg").predictions[0]
    """

    @naming_keywords
    def __init__(
        self,
        bundle: str | os.PathLike[str],
        *,
        runtime: str = "auto",
        frontend: str = "auto",
        device: str = "auto",
        precision: str = "auto",
        limits: Limits | None = None,
        threshold: float | None = None,
        keyframes: bool = False,
    ) -> None:
        opened = Bundle.open(bundle).with_threshold(threshold).with_keyframes(keyframes)
        opened = replace(opened, folder=opened.folder.absolute())
        self._arguments = _Arguments(opened, runtime, frontend, device, precision, limits or Limits())
        self._closed = False
        self._open()

    def _open(self) -> Workers:
        given = self._arguments
        cascade = Cascade.open(given.bundle, given.runtime, given.frontend, given.device, given.precision, given.limits)
        self.model: str = cascade.manifest.model.name
        self.task: str = cascade.task.name
        self.labels: tuple[str, ...] = cascade.manifest.classes.labels
        self.runtime: str = cascade.engine.name
        self.device: str = str(cascade.engine.device)
        self.precision: str = cascade.engine.precision
        self.frontend: str = cascade.frontend.name
        self.clip_frames: int | None = cascade.manifest.input.frames
        workers = Workers(cascade)
        self._workers: Workers | None = workers
        _OPEN_PREDICTORS.add(self)
        return workers

    def predict(self, input: Input, topk: int = 5, *, bgr: bool = False) -> Result:
        """Returns the result for one photo or video.

        Args:
            input: A path, encoded bytes, an open file, a PIL image, a uint8 array or tensor, or a float tensor that
                is already normalised and at the input size.
            topk: How many classes to return. A detector returns every box that reaches its threshold.
            bgr: Says that uint8 arrays and tensors are in OpenCV's order of channels.

        Raises:
            InputError: The input cannot be read.
        """
        workers = self._opened()
        (outcome,) = workers.run([self._source(input, bgr)], partial(workers.cascade.results, topk=_checked(topk)))
        if isinstance(outcome, InputError):
            raise outcome
        return outcome

    def predict_many(
        self, inputs: Iterable[Input], topk: int = 5, *, bgr: bool = False
    ) -> Iterator[Result | InputError]:
        """Streams one outcome for each input, in order and in bounded memory. A bad input yields its error.

        Anything but a list or a tuple is drawn from on another thread, and each input is copied as it is drawn. So
        a generator may refill one array, be slow, or wait for an answer before it yields again.
        """
        if _is_one_input(inputs):
            raise UsageError(_ONE_INPUT)
        try:
            sources = map(partial(self._source, bgr=bgr), inputs)
        except TypeError:
            raise UsageError(_ONE_INPUT) from None
        workers = self._opened()
        return workers.stream(
            AtRest(sources) if is_at_rest(inputs) else sources, partial(workers.cascade.results, topk=_checked(topk))
        )

    def predict_timeline(self, input: Input, window: float, topk: int = 5) -> Iterator[Result]:
        """Streams a result for each `window` seconds of a video. Raises InputError where it turns out bad.

        An open file that cannot seek, such as a pipe, is read as it arrives and may be endless.
        """
        if not isinstance(window, Real) or not 0 < float(window) < math.inf:
            raise UsageError(f"The window must be a number of seconds above 0, not {window!r}.")
        reader = CpuFrontEnd.like(self._opened().cascade.frontend)  # DALI would take the whole file for each window
        if is_stream(input):
            return self._timeline(name_of(input), reader.live_windows(input, float(window)), _checked(topk))
        source = self._source(input, bgr=False)
        if isinstance(source, InputError):
            raise source
        return self._timeline(name_of(source), reader.windows(source, float(window)), _checked(topk))

    def outputs(self, batch: NDArray[Any]) -> Outputs:
        """The network's raw outputs by name, for uint8 images (NHWC) or clips (NTHWC) that are at its input size."""
        return self._opened().cascade.engine.run(np.asarray(batch))

    def logits(self, batch: NDArray[Any]) -> NDArray[np.float32]:
        """A classifier's one output, of shape (N, classes), for a batch that `outputs` takes."""
        if self.task == "embedding":
            raise UsageError('This model gives embeddings and no logits; call outputs(batch)["embedding"].')
        return self.outputs(batch)[LOGITS]

    def close(self) -> None:
        """Finishes the work in flight, then frees the threads and the engine."""
        self._close(cancel=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._close(cancel=any(part is not None for part in exception))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_workers": None}

    def _close(self, cancel: bool) -> None:
        workers, self._workers, self._closed = self._workers, None, True
        if workers:
            workers.close(cancel)

    def _source(self, input: Input, bgr: bool) -> Source | InputError:
        manifest = self._arguments.bundle.manifest
        return as_source(input, manifest.input, manifest.preprocessing, bgr)

    def _opened(self) -> Workers:
        if self._closed:
            raise UsageError(CLOSED)
        return self._workers or self._open()

    def _timeline(
        self, name: str, windows: Generator[tuple["Span | None", Read], None, None], topk: int
    ) -> Iterator[Result]:
        cascade = self._opened().cascade
        variant = cascade.variants[-1]
        with closing(windows):
            for span, (rows, frames, sizes) in windows:
                answers = answers_or_none(cascade.task, variant.engine.run(np.stack(rows)))
                outcome = variant.merged(cascade.task, name, answers, frames, sizes)
                if isinstance(outcome, InputError):
                    raise outcome
                result = cascade.result(name, outcome, topk)
                if span:
                    result = replace(result, start=span.start, end=span.end)
                yield result


def _is_one_input(inputs: Any) -> bool:
    """Whether it can be iterated, but is meant as a whole: a path, a file or its bytes, or one image."""
    if isinstance(inputs, np.ndarray):
        return inputs.ndim == 3 and inputs.shape[-1] in (1, 3, 4)
    if is_tensor(inputs):
        return bool(inputs.ndim == 3)
    return isinstance(inputs, str | bytes | bytearray | os.PathLike) or is_open_file(inputs)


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

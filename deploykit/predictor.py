"""The public way from inputs to top-k."""

import logging
import math
import os
import threading
import weakref
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from deploykit.common.bundle.reader import Bundle
from deploykit.common.core.limits import Limits
from deploykit.common.core.outputs import LOGITS, Outputs
from deploykit.common.core.tensors import is_tensor
from deploykit.common.host.libraries import keep_for_ever
from deploykit.errors import InputError, UsageError
from deploykit.results import Result
from deploykit.runtime.inference.cascade import Cascade, class_indices
from deploykit.runtime.inference.streaming import AtRest, is_at_rest
from deploykit.runtime.inference.workers import CLOSED, Workers
from deploykit.runtime.media.cpu import CpuFrontEnd
from deploykit.runtime.media.python_objects import Input, as_source, is_open_file, is_stream, opened_if_pipe
from deploykit.runtime.media.source import Read, Source, blaming, name_of
from deploykit.spelling import spelt

if TYPE_CHECKING:
    from deploykit.runtime.inference.frame_run import FrameOptions
    from deploykit.runtime.media.frames import Frame
    from deploykit.runtime.media.windows import Span

log = logging.getLogger(__name__)

_ONE_INPUT = "predict_many takes several inputs; for one, call predict or put it in a list."


class Predictor:
    """Runs a bundle on photos and videos.

    It is safe to share between threads. In another process, after pickling or `fork`, it opens its bundle anew.
    Use it in a `with` block, or call `close`; after that, its methods raise UsageError.

    Args:
        bundle: The folder that `export` or `pack` wrote.
        runtime: Such as `openvino` or `tensorrt`. `auto` takes the fastest that works here.
        frontend: What decodes and resizes: `cpu`, `dali` or `auto`.
        device: `cpu`, `cuda`, `cuda:N` or `auto`.
        precision: `int8`, `bfloat16`, `float16`, `float32`, or `auto` for the fastest that keeps the accuracy.
        limits: The largest inputs that are decoded.
        threshold: The least score of a yes, a tag or a box, in place of the bundle's.
        keyframes: Take the keyframe nearest to each sampled frame, which is far quicker to decode.
        classes: The names or indices of the only classes to show. A mask is void for the others.

    Attributes:
        model, task, labels: The names of the network, its task and its classes.
        runtime, frontend, device, precision: What was chosen, and never `auto`.
        clip_frames: The length of a clip, or None for an image model.

    Raises:
        GateError: The runtime gives wrong answers for this bundle on this machine.

    Example:
        >>> with Predictor("bundle") as predictor:
        ...     best = predictor.predict("photo.jpg").predictions[0]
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
        threshold: float | None = None,
        keyframes: bool = False,
        classes: str | Iterable[str | int] | None = None,
    ) -> None:
        opened = Bundle.open(bundle).with_threshold(threshold).with_keyframes(keyframes)
        # These three are all that it takes to open the same Predictor in another process.
        self._bundle = replace(opened, folder=opened.folder.absolute())
        self._choices = (runtime, frontend, device, precision, limits or Limits())
        self._only_classes = class_indices(classes, opened.manifest)
        self._closed = False
        self._open()

    def _open(self) -> Workers:
        cascade = replace(Cascade.open(self._bundle, *self._choices), only_classes=self._only_classes)
        if cascade.task.tiling:
            cascade.frontend.on_sampling = _SamplingNotice()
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
        """Runs the model on one photo or video. Raises InputError if that cannot be read.

        Args:
            input: A path, encoded bytes, an open file, a PIL image, a uint8 array or tensor, or a normalised float
                tensor at the input size.
            topk: How many classes to return. A detector returns every box that reaches its threshold.
            bgr: Whether uint8 arrays and tensors have OpenCV's order of channels.
        """
        workers = self._opened()
        (outcome,) = workers.run([self._source(input, bgr)], partial(workers.cascade.results, topk=_checked(topk)))
        if isinstance(outcome, InputError):
            raise outcome
        return outcome

    def predict_many(
        self, inputs: Iterable[Input], topk: int = 5, *, bgr: bool = False
    ) -> Iterator[Result | InputError]:
        """Runs `predict` on any number of inputs, in order, in batches and in bounded memory.

        An input that cannot be read gives its `InputError`, which is not raised. Anything but a list or a tuple is
        drawn from on another thread, and each input is copied, so a generator may refill one array.

        Example:
            >>> for outcome in predictor.predict_many(Path("photos").glob("*.jpg")):
            ...     print(outcome.to_dict())
        """
        if _is_one_input(inputs):
            raise UsageError(_ONE_INPUT)
        try:
            sources = map(partial(self._source, bgr=bgr), inputs)
        except TypeError:
            raise UsageError(_ONE_INPUT) from None
        workers = self._opened()
        as_results = partial(workers.cascade.results, topk=_checked(topk))
        return workers.stream(AtRest(sources) if is_at_rest(inputs) else sources, as_results)

    def predict_timeline(self, input: Input, window: float, topk: int = 5) -> Iterator[Result]:
        """Gives a result for each `window` seconds of a video. The last window may be shorter.

        A pipe is read as it arrives, and may be endless. The iterator raises InputError when it reaches any damage.

        Example:
            >>> for result in predictor.predict_timeline("video.mp4", window=10):
            ...     print(result.start, result.end, result.predictions[0].label)
        """
        if not isinstance(window, Real) or not 0 < float(window) < math.inf:
            raise UsageError(f"The window must be a number of seconds above 0, not {window!r}.")
        reader = CpuFrontEnd.like(self._opened().cascade.frontend)  # DALI would take the whole file for each window
        if is_stream(input := opened_if_pipe(input)):
            return self._timeline(name_of(input), reader.live_windows(input, float(window)), _checked(topk))
        source = self._source(input, bgr=False)
        if isinstance(source, InputError):
            raise source
        return self._timeline(name_of(source), reader.windows(source, float(window)), _checked(topk))

    def predict_frames(
        self,
        video: Input,
        every: int = 1,
        track: bool = False,
        skip_still: bool = False,
        *,
        live: bool = False,
        topk: int = 5,
    ) -> Iterator[Result]:
        """Runs an image model on the frames of a video, in flat memory. Each result has its `frames` and `start`.

        Args:
            video: A path, encoded bytes or an open file, which is read as in `predict_timeline`.
            every: Answer frame 0 and each so many after it.
            track: Give each box the `track` of its object. It needs the extra `track`.
            skip_still: Reuse the last answer while the picture hardly changes, for at most a second.
            live: Drop frames that the model has no time for.
        """
        from deploykit.runtime.inference.frame_run import FrameOptions  # PyAV is slow to import

        frames = self._frames(video, FrameOptions(every, track, skip_still, live), topk, with_others=False)
        return (result for _, result in frames if result)

    def outputs(self, batch: NDArray[Any]) -> Outputs:
        """Runs the network alone, on uint8 images (NHWC) or clips (NTHWC) at its input size.

        Returns:
            The raw float32 outputs by name, such as `logits` or `embedding`.
        """
        return self._opened().cascade.engine.run(np.asarray(batch))

    def logits(self, batch: NDArray[Any]) -> NDArray[np.float32]:
        """Returns `outputs(batch)["logits"]`. A classifier's have the shape (N, classes)."""
        outputs = self.outputs(batch)
        if LOGITS not in outputs:
            raise UsageError(f'This model gives no logits; call outputs(batch)["{next(iter(outputs))}"].')
        return outputs[LOGITS]

    def close(self) -> None:
        """Finishes the work in flight, then frees the threads and the engine. Closing again does nothing."""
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
        manifest = self._bundle.manifest
        return as_source(input, manifest.input, manifest.preprocessing, bgr)

    def _opened(self) -> Workers:
        if self._closed:
            raise UsageError(CLOSED)
        if workers := self._workers:
            return workers
        with _reopening:  # so that threads which race here share one engine
            return self._workers or self._open()

    def _frames(
        self, video: Input, options: "FrameOptions", topk: int, with_others: bool
    ) -> Generator[tuple["Frame | None", Result | None], None, None]:
        """Gives what `FrameRun.frames` does. A photo has one result, and no frame."""
        from deploykit.runtime.inference.frame_run import FrameRun

        options.check(self._bundle.manifest)
        workers, topk = self._opened(), _checked(topk)
        if is_stream(stream := opened_if_pipe(video)):
            return FrameRun(workers, stream, options, topk).frames(with_others)
        source = self._source(video, bgr=False)
        if isinstance(source, InputError):
            raise source
        if not isinstance(source, str | bytes | os.PathLike):
            raise UsageError("predict_frames takes a video's file, bytes or pipe; give decoded ones to predict_many.")
        with blaming(source):
            is_video = CpuFrontEnd.like(workers.cascade.frontend).is_video_file(source)
        if not is_video:
            return ((None, self.predict(photo, topk)) for photo in [source])
        return FrameRun(workers, source, options, topk).frames(with_others)

    def _timeline(
        self, name: str, windows: Generator[tuple["Span | None", Read], None, None], topk: int
    ) -> Iterator[Result]:
        cascade = self._opened().cascade
        with closing(windows):
            for span, read in windows:
                outcome = cascade.variants[-1].answer_one(cascade.task, name, read)
                if isinstance(outcome, InputError):
                    raise outcome
                (result,) = cascade.results([name], [outcome], topk)
                yield replace(result, start=span.start, end=span.end) if span else result


class _SamplingNotice:
    """Says once that boxes or masks are given for only a few frames of a video."""

    is_said = False

    def __call__(self, taken: int, frames: int) -> None:
        if taken < frames and not self.is_said:
            self.is_said = True
            remedy = spelt(command_line="add --every 1", python="call predict_frames")
            log.warning("Only %d of a video's %d frames are answered; for each of them, %s.", taken, frames, remedy)


def _is_one_input(inputs: Any) -> bool:
    """Tells whether it can be iterated, but is meant as a whole: a path, a file or its bytes, or one image."""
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
_reopening = threading.Lock()


def _set_inherited_workers_aside() -> None:
    global _reopening
    _reopening = threading.Lock()  # a thread of the parent may have held it
    for predictor in _OPEN_PREDICTORS:
        keep_for_ever(predictor._workers)
        predictor._workers = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_set_inherited_workers_aside)

"""Answers a video frame by frame. One thread decodes, the workers run the network, and the caller draws."""

import logging
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import chain
from numbers import Integral
from typing import BinaryIO, NamedTuple

from deploykit.common.bundle.manifest import Manifest
from deploykit.common.tasks.base import Answer, Task
from deploykit.errors import InputError, UsageError
from deploykit.results import Result
from deploykit.runtime.inference.stills import CHECK_DELAY, Action, StillSkipper
from deploykit.runtime.inference.tracking import WEAKEST_BOX, Tracker
from deploykit.runtime.inference.workers import Workers
from deploykit.runtime.media.frames import Frame, FreshFrames, every_frame
from deploykit.runtime.media.source import Encoded, blaming, name_of
from deploykit.spelling import flag, spelt

log = logging.getLogger(__name__)

_PIXELS_IN_FLIGHT = 64e6


@dataclass(frozen=True)
class FrameOptions:
    """The arguments of `Predictor.predict_frames`."""

    every: int = 1
    track: bool = False
    skip_still: bool = False
    live: bool = False

    def check(self, manifest: Manifest) -> None:
        """Raises UsageError if they are wrong, or do not fit the model."""
        if not isinstance(self.every, Integral) or self.every < 1:
            raise UsageError(f"{flag('every')} must be a whole number from 1 up, not {self.every!r}.")
        if manifest.input.frames:
            remedy = spelt(command_line="give --window SECONDS", python="call predict_timeline")
            raise UsageError(f"This model takes clips, so it cannot answer single frames; {remedy}.")
        if self.track and manifest.make_task().label_kind != "boxes":
            raise UsageError(
                f"{flag('track', True)} follows boxes, and this bundle's task is {manifest.meaning.task}; leave it out."
            )


class _Step(NamedTuple):
    frame: Frame
    action: Action | None
    """None for a frame that is only drawn."""
    answer: Answer = None
    result: Result | InputError | None = None


class FrameRun:
    """One pass over one video."""

    def __init__(self, workers: Workers, source: Encoded | BinaryIO, options: FrameOptions, topk: int) -> None:
        self._workers, self._source, self._options, self._topk = workers, source, options, topk
        self._cascade = workers.cascade.with_cpu_front_ends()
        self._task: Task = self._cascade.task
        self._tracker = self._skipper = None
        if options.track:
            threshold = self._task.threshold or 0
            self._tracker = Tracker(threshold)
            self._cascade = self._cascade.with_threshold(min(threshold, WEAKEST_BOX))
        if options.skip_still:
            self._skipper = StillSkipper(self._cascade.frontend)

    def frames(self, with_others: bool) -> Generator[tuple[Frame, Result | None], None, None]:
        """Yields each answered frame with its result. `with_others` adds those between them, without one."""
        options, name = self._options, name_of(self._source)
        with ExitStack() as cleanup:
            decoded = every_frame(self._source, self._cascade.frontend.limits, in_real_time=options.live)
            if options.live or not with_others:
                decoded = (frame for frame in decoded if frame.number % options.every == 0)
            frames: Iterator[Frame] = decoded
            if options.live:
                camera = cleanup.enter_context(closing(FreshFrames(decoded)))
                frames = iter(camera)
            first = next(frames)
            if options.live:
                cleanup.callback(lambda: log.info("%s: %s frames were dropped.", name, f"{camera.dropped:,}"))
            if self._skipper:
                cleanup.callback(log.info, "%s: %s.", name, self._skipper)
            planned = map(self._plan, chain([first], frames))
            yield from self._in_order(self._workers.map(self._answer, planned, self._max_ahead(first)))

    def _max_ahead(self, first: Frame) -> int:
        if self._options.live:  # a frame is taken only when nothing can hold it up
            return 1
        pixels = first.decoded.frame.height * first.decoded.frame.width
        fitting = max(2, int(_PIXELS_IN_FLIGHT / pixels))
        return min(fitting, CHECK_DELAY) if self._skipper else fitting

    def _plan(self, frame: Frame) -> _Step:
        if frame.number % self._options.every:
            return _Step(frame, None)
        with blaming(self._source):
            return _Step(frame, self._skipper.plan(frame) if self._skipper else "answer")

    def _answer(self, steps: Sequence[_Step]) -> list[_Step]:
        cascade, name, done = self._cascade, name_of(self._source), list(steps)
        wanted = [at for at, step in enumerate(steps) if step.action in ("answer", "check")]
        with blaming(self._source):
            pictures = [steps[at].frame.decoded.picture(cascade.frontend.preprocessing) for at in wanted]
        for at, outcome in zip(wanted, cascade.answer(pictures), strict=True):
            if isinstance(outcome, InputError):
                failure = InputError(name, f"{outcome.reason}, in frame {steps[at].frame.number}")
                done[at] = steps[at]._replace(result=failure)
            else:
                (result,) = cascade.results([name], [outcome], self._topk)
                done[at] = steps[at]._replace(answer=outcome.answer, result=result)
        return done

    def _in_order(self, steps: Iterator[_Step]) -> Iterator[tuple[Frame, Result | None]]:
        """Does what depends on the frames before: reusing, checking and tracking."""
        last = None
        for step in steps:
            frame, action = step.frame, step.action
            if action is None:
                yield frame, None
                continue
            earlier = last or step
            last = earlier if action == "reuse" else step
            if not isinstance(last.result, Result):
                raise last.result or AssertionError
            if self._skipper:
                agrees = action == "check" and self._task.agree(*self._task.decide([step.answer, earlier.answer]))
                self._skipper.record(action, agrees)
            result = _for_frame(last.result, frame, reused=action == "reuse")
            yield frame, self._tracker(result) if self._tracker else result


def _for_frame(result: Result, frame: Frame, reused: bool) -> Result:
    predictions = tuple(replace(each, frame=frame.number) if each.box else each for each in result.predictions)
    return replace(result, predictions=predictions, frames=(frame.number,), start=round(frame.start, 6), reused=reused)

"""From inputs to answers: each variant's front end and engine in turn, and the task that reads their outputs.

`Predictor`, the server and the accuracy gate put their own threads on a cascade. Most bundles hold one variant.
"""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from deploykit.common.bundle.manifest import Manifest
from deploykit.common.bundle.reader import Bundle
from deploykit.common.core.geometry import ImageSize
from deploykit.common.core.limits import Limits
from deploykit.common.host.cancellation import stop_if_cancelled
from deploykit.common.tasks.base import Answer, Task
from deploykit.errors import InputError, UsageError, without_frames
from deploykit.results import Result
from deploykit.runtime.engines.base import Runtime
from deploykit.runtime.engines.registry import open_checked, open_runtime
from deploykit.runtime.inference.rows import Row, row_answers
from deploykit.runtime.media.cpu import CpuFrontEnd
from deploykit.runtime.media.frontend import FrontEnd, Loaded
from deploykit.runtime.media.registry import open_frontend
from deploykit.runtime.media.shared_batch import SharedBatch
from deploykit.runtime.media.source import Read, Source, name_of
from deploykit.spelling import flag

log = logging.getLogger(__name__)

_MAX_QUIET_SHRINKING = 4


class Answered(NamedTuple):
    answer: Answer
    frames: tuple[int, ...] | None
    """For a video, the frames that the answer comes from."""
    variant: str
    brightness: float = math.nan
    """The mean level of the pixels that the network saw, from 0 to 255. It is not known on a GPU, or for tiles."""
    novelty: float = 0
    """From a cheap variant: how unlike the data that it was made for the input is. A video has its rows' mean."""


@dataclass(frozen=True)
class OpenVariant:
    """One variant, ready to run."""

    frontend: FrontEnd
    engine: Runtime
    min_confidence: float | None = None
    max_novelty: float = math.inf
    condenses: bool = False
    """Whether it takes the small outputs of a graph for a GPU. They give the same results, but hold no more."""

    def answer(self, task: Task, sources: Sequence[Source], loaded: Loaded) -> Iterator[Answered | InputError]:
        """Yields an outcome for each source, from what this variant's front end has `loaded`."""
        rows: dict[int, list[Row]] = {}
        brightness: dict[int, float] = {}
        for block in loaded.blocks:
            brightness.update(zip(block.owners, block.brightness(), strict=True))
            block_rows = row_answers(task, self.engine, block.pixels, self.condenses)
            for position, row in zip(block.owners, block_rows, strict=True):
                rows.setdefault(position, []).append(row)
        for position, source in enumerate(sources):
            if position in loaded.errors:
                yield loaded.errors[position]
            elif any(row.answer is None for row in rows[position]):
                yield self._not_finite(source)
            else:
                answers, novelties = zip(*rows[position], strict=True)
                answered = self._merged(task, answers, loaded.sizes[position], loaded.frames.get(position))
                yield answered._replace(brightness=brightness[position], novelty=sum(novelties) / len(answers))

    def answer_one(self, task: Task, source: Source, read: Read | InputError) -> Answered | InputError:
        """Answers one input a batch at a time, so that the outputs of its many tiles are never held together."""
        if isinstance(read, InputError):
            return read

        def rows() -> Iterator[Answer]:
            step = self.engine.batch_size * self.engine.lanes
            for start in range(0, len(read.rows), step):
                stop_if_cancelled()
                for row in row_answers(task, self.engine, np.stack(read.rows[start : start + step])):
                    if row.answer is None:
                        raise self._not_finite(source)
                    yield row.answer

        try:
            return self._merged(task, rows(), read.sizes, read.frames)
        except InputError as error:
            return without_frames(error)

    def _not_finite(self, source: Source) -> InputError:
        return InputError(name_of(source), f"the network's output is not finite in {self.engine.precision}")

    def _merged(
        self, task: Task, rows: Iterable[Answer], sizes: Sequence[ImageSize], frames: tuple[int, ...] | None
    ) -> Answered:
        graph = self.engine.graph
        if not task.meaning.locates:
            return Answered(task.merge(list(rows), (), frames), frames, graph.variant)
        framings = self.frontend.framings(sizes)
        if task.tiling and framings[0].shrinking > _MAX_QUIET_SHRINKING:
            _warn_of_shrinking(graph.file.unchecked_path.parent)
        return Answered(task.merge(rows, framings, frames), frames, graph.variant)

    def is_unsure(self, task: Task, outcome: Answered | InputError) -> bool:
        """Tells whether the next variant should have a try. It gets errors too: only this network may have failed."""
        if self.min_confidence is None:
            return False
        if isinstance(outcome, InputError) or outcome.novelty > self.max_novelty:
            return True
        return task.confidence(outcome.answer) < self.min_confidence


@dataclass(frozen=True)
class Cascade:
    """Safe to share between threads."""

    manifest: Manifest
    task: Task
    variants: tuple[OpenVariant, ...]
    version: str
    """The version of its bundle."""
    only_classes: frozenset[int] | None = None
    """If it is set, results leave the other classes out."""

    @classmethod
    def open(
        cls,
        bundle: Bundle,
        runtime: str = "auto",
        frontend: str = "auto",
        device: str = "auto",
        precision: str = "auto",
        limits: Limits | None = None,
    ) -> Self:
        """Opens a bundle with the choices of `Predictor`, each of which may be `auto`."""
        return cls.ending_in(bundle, open_runtime(bundle, runtime, device, precision), frontend, limits)

    @classmethod
    def ending_in(cls, bundle: Bundle, last: Runtime, frontend: str = "auto", limits: Limits | None = None) -> Self:
        """Opens the cheaper variants on the runtime, device and precision of the `last` engine."""
        variants = []
        is_exact = last.precision == "float32" and bundle.manifest.quantization.method != "none"
        for variant in bundle.manifest.variants[:-1]:
            if not is_exact and (graph := bundle.find_graph(last.graph.kind, variant.name)):
                opened = _open_variant(bundle, open_checked(type(last), bundle, graph, last.device), frontend, limits)
                most = math.inf if variant.max_novelty is None else variant.max_novelty
                variants.append(replace(opened, min_confidence=variant.least_confidence, max_novelty=most))
            else:
                lacking = f"{last.precision} graph for {last.name}"
                log.warning("The variant %s has no %s, so it is left out.", variant.name, lacking)
        variants.append(_open_variant(bundle, last, frontend, limits))
        return cls(bundle.manifest, bundle.manifest.make_task(), tuple(variants), bundle.version)

    @classmethod
    def of_one(cls, bundle: Bundle, engine: Runtime, frontend: str = "auto", limits: Limits | None = None) -> Self:
        """Makes a cascade in which this engine answers everything, whatever variants the bundle has."""
        variant = _open_variant(bundle, engine, frontend, limits)
        return cls(bundle.manifest, bundle.manifest.make_task(), (variant,), bundle.version)

    def __str__(self) -> str:
        engine = f"{self.engine.graph.kind.label} on {self.engine.name} ({self.engine.device})"
        return f"{self.manifest.model.name} in {engine}, {self.frontend.name} front end"

    @property
    def engine(self) -> Runtime:
        """The last variant's engine. It also runs pixels that a caller has prepared, and timelines."""
        return self.variants[-1].engine

    @property
    def frontend(self) -> FrontEnd:
        """The last variant's front end."""
        return self.variants[-1].frontend

    @property
    def batch_size(self) -> int:
        """How many inputs to give each call of `answer`. The first variant sees them all, so it decides."""
        first = self.variants[0]
        return max(first.engine.batch_size, first.frontend.batch_size)

    @property
    def workers(self) -> int:
        """Twice the lanes: while one worker waits for the engine, another decodes its next input."""
        return max(2 * self.engine.lanes, self.engine.tuning.threads)

    def warm_up(self) -> None:
        """Runs a whole batch on each engine. After that, the bundle's files may be replaced or removed."""
        for variant in self.variants:
            variant.engine.warm_up()

    def with_threshold(self, threshold: float | None) -> Self:
        """Returns the same engines at another threshold. None leaves it. Raises UsageError if the task has none."""
        if threshold is None:
            return self
        manifest = self.manifest.with_threshold(threshold)
        return replace(self, manifest=manifest, task=manifest.make_task())

    def with_cpu_front_ends(self) -> Self:
        """Returns the same engines behind front ends that take decoded pictures."""
        variants = tuple(replace(each, frontend=CpuFrontEnd.like(each.frontend)) for each in self.variants)
        return replace(self, variants=variants)

    def with_whole_outputs(self) -> Self:
        """Returns the same engines, with answers that also hold the boxes below the threshold, as AP needs."""
        return replace(self, variants=tuple(replace(variant, condenses=False) for variant in self.variants))

    def answer(self, sources: Sequence[Source]) -> Iterator[Answered | InputError]:
        """Gives an outcome for each input, from the first variant that is sure of it.

        A mask is enlarged only when its turn comes, so a caller need not hold those of a whole batch.
        """
        first = self.variants[0]
        if isinstance(reader := first.frontend, CpuFrontEnd) and reader.preprocessing.tiling:
            return (first.answer_one(self.task, source, reader.read_or_error(source)) for source in sources)
        if len(self.variants) == 1:
            return first.answer(self.task, sources, first.frontend.load(sources))

        batch = SharedBatch(sources, [variant.frontend for variant in self.variants])
        outcomes: dict[int, Answered | InputError] = {}
        waiting = list(range(len(sources)))
        for turn, variant in enumerate(self.variants):
            answered = variant.answer(self.task, [sources[position] for position in waiting], batch.load(turn, waiting))
            outcomes.update(zip(waiting, answered, strict=True))
            waiting = [position for position in waiting if variant.is_unsure(self.task, outcomes[position])]
            if not waiting:
                break
        return iter(outcomes.values())

    def results(self, names: Sequence[str], answered: Sequence[Answered], topk: int) -> list[Result]:
        answers = [each.answer for each in answered]
        if self.only_classes is None:
            shown = self.task.show(answers, topk)
        else:
            shown = self.task.show_only(answers, topk, self.only_classes)
        has_several = len(self.manifest.variants) > 1
        return [
            Result(name, frames=each.frames, variant=each.variant if has_several else None, **own._asdict())
            for name, own, each in zip(names, shown, answered, strict=True)
        ]


def class_indices(classes: str | Iterable[str | int] | None, manifest: Manifest) -> frozenset[int] | None:
    """Reads a list of classes, or a text in which commas set them off."""
    if classes is None:
        return None
    from deploykit.common.datasets.labels import ClassIndex  # slow to import

    if manifest.make_task().vector_key:
        raise UsageError(f"This bundle's task is {manifest.meaning.task}, so leave out {flag('classes')}.")
    index, where = ClassIndex(manifest.classes), flag("classes")
    if isinstance(classes, str):
        indices = index.of_tags(classes, where)
    else:
        indices = {index.of(each if isinstance(each, str) else f"index:{each}", where) for each in classes}
    if not indices:
        raise UsageError(f"{where} names no class; name some, or leave it out.")
    return frozenset(indices)


@cache  # once for each bundle
def _warn_of_shrinking(bundle: Path) -> None:
    log.warning(
        "An input is shrunk over %d times for the network, so small things may be missed; to cut it into tiles, "
        "export with %s.",
        _MAX_QUIET_SHRINKING,
        flag("tile", True),
    )


def _open_variant(bundle: Bundle, engine: Runtime, frontend: str, limits: Limits | None) -> OpenVariant:
    graph = engine.graph
    opened = open_frontend(frontend, graph.input, graph.preprocessing, bundle.manifest.sampling, engine.device, limits)
    return OpenVariant(opened, engine, condenses=bool(graph.condensed))

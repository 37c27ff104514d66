"""A front end and a runtime, joined: inputs in, scores out. `Predictor` and the server put their own threads on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from deploykit.bundle.manifest import Manifest
from deploykit.bundle.reader import Bundle
from deploykit.core.limits import Limits
from deploykit.core.outputs import Logits, Score
from deploykit.errors import InputError
from deploykit.media.frontend import FrontEnd
from deploykit.media.registry import open_frontend
from deploykit.media.source import Source, name_of
from deploykit.results import Prediction, Result
from deploykit.runtimes.base import Runtime
from deploykit.runtimes.registry import open_runtime


class Scored(NamedTuple):
    scores: NDArray[np.float64]
    """For each class, averaged over a video's frames or clips."""
    frames: tuple[int, ...] | None


@dataclass(frozen=True)
class Pipeline:
    """Safe to share between threads."""

    manifest: Manifest
    frontend: FrontEnd
    engine: Runtime

    @classmethod
    def open(cls, bundle: Bundle, runtime: str, frontend: str, device: str, precision: str, limits: Limits) -> Self:
        engine = open_runtime(bundle, runtime, device, precision)
        return cls(bundle.manifest, open_frontend(bundle.manifest, frontend, engine.device, limits), engine)

    @property
    def batch_size(self) -> int:
        return max(self.engine.batch_size, self.frontend.batch_size)

    @property
    def workers(self) -> int:
        """Twice the lanes: while one worker waits for the engine, another decodes its next input."""
        return max(2 * self.engine.lanes, self.engine.tuning.threads)

    def score(self, sources: Sequence[Source]) -> list[Scored | InputError]:
        loaded = self.frontend.load(sources)
        outcomes: dict[int, Scored | InputError] = dict(loaded.errors)
        rows: dict[int, list[Logits]] = {}
        for block in loaded.blocks:
            for owner, logits in zip(block.owners, self.engine.run(block.pixels), strict=True):
                rows.setdefault(owner, []).append(logits)
        for position, own in rows.items():
            outcomes[position] = self.averaged(sources[position], np.stack(own), loaded.frames.get(position))
        return [outcomes[position] for position in range(len(sources))]

    def averaged(self, source: Source, rows: Logits, frames: tuple[int, ...] | None) -> Scored | InputError:
        if not np.isfinite(rows).all():
            return InputError(name_of(source), f"the network's output is not finite in {self.engine.precision}")
        return Scored(scores_of(rows, self.manifest.score).mean(axis=0), frames)

    def result(self, name: str, scored: Scored, topk: int) -> Result:
        labels, best = self.manifest.classes.labels, np.argsort(-scored.scores, kind="stable")[:topk].tolist()
        return Result(
            name, tuple(Prediction(index, labels[index], float(scored.scores[index])) for index in best), scored.frames
        )


def scores_of(logits: Logits, score: Score) -> NDArray[np.float64]:
    wide = logits.astype(np.float64)
    if score == "sigmoid":
        wide = np.exp(-np.logaddexp(0, -wide))
    elif score == "softmax":
        wide = np.exp(wide - wide.max(axis=1, keepdims=True))
        wide /= wide.sum(axis=1, keepdims=True)
    return wide

"""A box and a class for each object. The network scores a fixed number of candidate boxes, and the best are kept."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache
from itertools import chain, zip_longest
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from deploykit.common.core.annotations import TrueBoxes
from deploykit.common.core.geometry import Framing, areas, by_source, ious
from deploykit.common.core.outputs import BOXES, LOGITS, Outputs, OutputSpec
from deploykit.common.core.preprocessing import Tiling
from deploykit.common.tasks.average_precision import MatchedImages
from deploykit.common.tasks.base import Decisions, Metrics, Scorecard, Shown, Task
from deploykit.common.tasks.boxes import NOTHING_FOUND, Found, match_detections, non_max_suppression
from deploykit.common.tasks.comparisons import Agreement, Comparison, ExpectedLoss, WholeSetMetric
from deploykit.common.tasks.drawing import Canvas, colour_of
from deploykit.common.tasks.scores import Scores, logit, sigmoid, softmax
from deploykit.common.tasks.thresholds import FAILED_SCORE, ThresholdTask
from deploykit.common.tasks.tiles import merge_boxes
from deploykit.errors import join_first
from deploykit.results import Prediction, Result

log = logging.getLogger(__name__)

Frames: TypeAlias = tuple[Found, ...]
"""What was found in each sampled frame. A photo has one."""

_MIN_SCORE = 0.01  # AP hardly gains from weaker boxes
_ENOUGH_FOR_AP = 300
_MAX_DETECTIONS = 2000  # far above any crowd; it bounds the cost of a threshold near 0
_SAME_OBJECT_IOU = 0.5
_CLOSE_CALL = 0.8  # a box that misses the threshold, but has this fraction of it, still confirms the other model's
_LOSS_FOR_EACH_SQUARE = 1.3  # of AP, for a mean shift of 1 - IoU; measured on DETR
_NEAR_CHANCE_AP50 = 0.05
_SERVED_COLUMNS = 7


class _Candidates(NamedTuple):
    """The pairs of a box and a class that have any chance, in no order. Most are too weak to be worth sorting."""

    boxes: Scores
    """All of the network's boxes, as fractions of its input."""
    rows: NDArray[np.intp]
    """For each pair, its row of `boxes`."""
    classes: NDArray[np.intp]
    scores: Scores
    framing: Framing | None = None
    frame: int | None = None

    def from_score(self, min_score: float) -> Found:
        """Returns the pairs that reach a score, best first, with their boxes in the source."""
        strong = np.flatnonzero(self.scores >= np.float64(min_score))
        strong = strong[np.argsort(-self.scores[strong], kind="stable")]
        corners = self.boxes[self.rows[strong]].astype(np.float64)
        corners = self.framing.boxes_in_source(corners) if self.framing else corners.clip(0, 1)
        has_area = (corners[:, 2] > corners[:, 0]) & (areas(corners) > 0)  # one in the padding has none left
        return Found(corners, self.classes[strong], self.scores[strong].astype(np.float64), self.frame).picked(has_area)


_Answer: TypeAlias = tuple[_Candidates | Found, ...]
"""The candidates of each sampled frame or, if it was cut into tiles, their merged boxes."""


class Detection(ThresholdTask):
    """An answer holds candidates. They are sorted and suppressed only when it is shown or decided."""

    name = "detection"
    main_metric = "ap"
    label_kind = "boxes"
    draws = True
    tiling = Tiling(pyramid=True)
    topk_warning = "--topk counts classes, and does not apply to boxes; --threshold chooses those."

    @property
    def outputs(self) -> tuple[OutputSpec, ...]:
        (candidates,) = self.meaning.locations
        return (
            OutputSpec(name=LOGITS, shape=(candidates, self.meaning.width)),
            OutputSpec(name=BOXES, shape=(candidates, 4)),
        )

    @property
    def served(self) -> dict[str, tuple[int, ...]]:
        return {"detections": (-1, _SERVED_COLUMNS)}

    def answers(self, outputs: Outputs) -> list[_Candidates]:
        return [self._candidates(*row) for row in zip(outputs[LOGITS], outputs[BOXES], strict=True)]

    def _candidates(self, logits: Scores, boxes: Scores) -> _Candidates:
        min_score = min(_MIN_SCORE, self.threshold)
        values = softmax(logits) if self.meaning.score == "softmax" else logits
        values = values[:, : len(self.classes.labels)]  # without a background that comes last
        needs_sigmoid = self.meaning.score == "sigmoid"
        is_candidate = values >= (logit(min_score) if needs_sigmoid else min_score)
        if self.meaning.background == "first":
            is_candidate[:, 0] = False
        rows, classes = np.divmod(np.flatnonzero(is_candidate), values.shape[1])
        is_like_detr = self.meaning.nms is None and "softmax" in (self.meaning.score, self.meaning.final_activation)
        if self.meaning.best_class_only or is_like_detr:
            rows = np.unique(rows)
            classes = np.where(is_candidate[rows], values[rows], -np.inf).argmax(axis=1)
        scores = sigmoid(values[rows, classes]) if needs_sigmoid else values[rows, classes]
        return _Candidates(boxes.copy(), rows, classes, scores)

    def merge(
        self, answers: Iterable[_Candidates], framings: Sequence[Framing] = (), frames: Sequence[int] | None = None
    ) -> _Answer:
        rows = iter(answers)
        merged = [self._of_one_frame(rows, own) for own in by_source(framings)] if framings else list(rows)
        return tuple(each._replace(frame=frames[at]) if frames else each for at, each in enumerate(merged))

    def _of_one_frame(self, rows: Iterator[_Candidates], framings: Sequence[Framing]) -> _Candidates | Found:
        placed = (next(rows)._replace(framing=framing) for framing in framings)
        if len(framings) == 1:
            return next(placed)
        tiles = [self._detections(candidates, min(_MIN_SCORE, self.threshold)) for candidates in placed]
        return merge_boxes(tiles, framings, self.meaning.agnostic_nms)

    def show(self, answers: Sequence[_Answer], topk: int) -> list[Shown]:
        """Gives every box that reaches the threshold, frame by frame. `topk` counts classes, so it does not apply."""
        return [self.picture_of(self._kept(frames, self.threshold)) for frames in answers]

    def show_only(self, answers: Sequence[_Answer], topk: int | None, classes: Collection[int]) -> list[Shown]:
        return super().show_only(answers, None, classes)

    def picture_of(self, decision: Frames) -> Shown:
        predictions = []
        for found in decision:
            corners, classes, scores, frame = found.from_score(self.threshold)
            for box, index, score in zip(corners.round(2).tolist(), classes.tolist(), scores.tolist(), strict=True):
                predictions.append(Prediction(index, self.classes.labels[index], score, tuple(box), frame))
        return Shown(tuple(predictions))

    def text_lines(self, result: Result) -> Iterator[str]:
        for line, entry in zip_longest(super().text_lines(result), result.predictions):
            if entry and entry.box:
                line += "  from {:.0f}, {:.0f} to {:.0f}, {:.0f}".format(*entry.box)
            if entry and entry.track is not None:
                line += f", track {entry.track}"
            yield f"{line} in frame {entry.frame}" if entry and result.frames and not result.is_frame else line

    @property
    def csv_columns(self) -> list[str]:
        return [*super().csv_columns, "x0", "y0", "x1", "y1", "frame"]

    def csv_rows(self, result: Result) -> list[list[object]]:
        rows = zip(super().csv_rows(result), result.predictions, strict=True)
        return [[*row, *(entry.box or ()), entry.frame] for row, entry in rows]

    def draw(self, canvas: Canvas, result: Result, position: int) -> None:
        frame = result.frames[position] if result.frames else None
        for entry in reversed(result.predictions):  # the best is drawn last, on top
            if entry.box and entry.frame == frame:
                x0, y0, x1, y1 = (value * canvas.scale for value in entry.box)
                colour = colour_of(entry.index)
                canvas.pen.rectangle((x0, y0, x1, y1), outline=colour, width=max(2, canvas.line_height // 8))
                track = "" if entry.track is None else f" #{entry.track}"
                canvas.caption(f"{entry.label}{track}: {entry.score:.2f}", x0, y0 - canvas.line_height, colour)

    def as_array(self, answers: Sequence[_Answer]) -> NDArray[np.float32]:
        """Gives a row for each box: x0, y0, x1, y1, score, class and frame. Rows of -1 fill up shorter answers."""
        shown = [each.predictions for each in self.show(answers, topk=0)]
        array = np.full((len(shown), max(1, *map(len, shown)), _SERVED_COLUMNS), -1, np.float32)
        for rows, predictions in zip(array, shown, strict=True):
            for row, each in zip(rows, predictions, strict=False):
                row[:] = (*(each.box or ()), each.score, each.index, each.frame or 0)
        return array

    def decide(self, answers: Sequence[_Answer]) -> list[Frames]:
        return [self._kept(frames, min(_MIN_SCORE, self.threshold)) for frames in answers]

    def _kept(self, frames: _Answer, min_score: float) -> Frames:
        return tuple(self._detections(candidates, min_score) for candidates in frames)

    def _detections(self, candidates: _Candidates | Found, min_score: float) -> Found:
        """Keeps every box that reaches the threshold, and fills up with weaker ones down to `min_score`."""
        if isinstance(candidates, Found):
            return candidates.from_score(min_score)
        iou, agnostic = self.meaning.nms, self.meaning.agnostic_nms
        found = non_max_suppression(candidates.from_score(self.threshold), iou, _MAX_DETECTIONS + 1, agnostic)
        if len(found.scores) > _MAX_DETECTIONS:
            _warn_of_limit()
            return found.picked(np.arange(_MAX_DETECTIONS))
        if min_score < self.threshold and len(found.scores) < _ENOUGH_FOR_AP:
            return non_max_suppression(candidates.from_score(min_score), iou, _ENOUGH_FOR_AP, agnostic)
        return found

    def agree(self, first: Frames, second: Frames) -> bool:
        return self._agreement(first, second) == 1

    def _agreement(self, first: Frames, second: Frames) -> float:
        """Returns the fraction of the boxes that either model shows that the other has too."""
        confirmed = []
        for one, other in [*zip(first, second, strict=True), *zip(second, first, strict=True)]:
            witnesses = other.from_score(_CLOSE_CALL * self.threshold)
            truth = TrueBoxes.of(witnesses.corners, witnesses.classes)
            matches = match_detections(one.from_score(self.threshold), truth, np.array([_SAME_OBJECT_IOU]))
            confirmed += matches.is_hit[0].tolist()
        return float(np.mean(confirmed)) if confirmed else 1.0

    def metrics(self, decisions: Decisions, labels: Sequence[TrueBoxes]) -> Metrics:
        by_class = list(_matched_images(decisions, labels).by_class().values())
        return _metrics_of(np.mean(by_class, axis=0)) if by_class else {}

    def by_class(self, decisions: Decisions, labels: Sequence[TrueBoxes]) -> dict[int, Scorecard]:
        images = _matched_images(decisions, labels)
        return {
            index: Scorecard.of(decisions, images.images_with(index), _metrics_of(precisions))
            for index, precisions in images.by_class().items()
        }

    def scores_and_truth(self, decisions: Decisions, labels: Sequence[TrueBoxes]) -> tuple[Scores, NDArray[np.bool_]]:
        """Matches detections at an IoU of 0.5. An object that none found is a positive without a score."""
        images = _matched_images(decisions, labels)
        scores, is_hit = images.at_half_overlap()
        missed = images.object_count - int(is_hit.sum())
        return np.append(scores, [FAILED_SCORE] * missed), np.append(is_hit, np.ones(missed, np.bool_))

    def compare_on_labels(
        self, ours: Decisions, theirs: Decisions, labels: Sequence[TrueBoxes], their_task: Task
    ) -> list[Comparison]:
        our_images, their_images = _matched_images(ours, labels), _matched_images(theirs, labels)
        if not their_images.mean() > 0:
            return []
        return [WholeSetMetric("AP", our_images.mean, their_images.mean, len(labels), rarest=our_images.object_count)]

    def compare_without_labels(self, ours: Decisions, theirs: Decisions) -> list[Agreement]:
        """Measures how many boxes match. Inputs in which neither model shows one prove nothing, and are left out."""
        values = []
        for own, other in zip(ours, theirs, strict=True):
            if other is None:
                continue
            if own is None:
                values.append(0.0)
            elif self.picture_of(own + other).predictions:
                values.append(self._agreement(own, other))
        return [Agreement("matched boxes", values or [1.0])]  # a single value leaves the gate undecided

    def is_near_chance(self, metrics: Metrics, labels: Sequence[TrueBoxes]) -> bool:
        return metrics.get("ap50", 1) < _NEAR_CHANCE_AP50

    def doubt_about_labels(self, decisions: Decisions, labels: Sequence[TrueBoxes]) -> str | None:
        doubt = super().doubt_about_labels(decisions, labels)
        return doubt and f"{doubt} For a module of your own, also check `box_format` and `background`."

    def expected_loss(self, ours: Sequence[Frames], theirs: Sequence[Frames]) -> ExpectedLoss:
        """Measures how far the reference's boxes have moved in each image, each weighted by its score.

        A shift adds to the model's own error as noise does, by its square.
        """
        losses, weights = [], []
        for own, other in zip(chain(*ours), chain(*theirs), strict=True):
            own, other = own.from_score(self.threshold / 5), other.from_score(self.threshold)
            overlaps = ious(other.corners, own.corners) * (other.classes[:, None] == own.classes)
            weights.append(other.scores.sum())
            shift = other.scores @ (1 - overlaps.max(axis=1, initial=0)) / max(weights[-1], 1e-12)
            losses.append(min(_LOSS_FOR_EACH_SQUARE * shift**2, 1))
        return ExpectedLoss.of("AP", losses, weights)

    def describe(self, decision: Frames, reference: Frames) -> str:
        return _counted([each.label for each in self.picture_of(decision).predictions])

    def describe_label(self, label: TrueBoxes, names: Sequence[str]) -> str:
        return _counted([names[index] for index in label.classes[~label.is_ignored]])


@cache  # once is enough
def _warn_of_limit() -> None:
    log.warning("Over %d boxes of an image reach the threshold, and only the best are kept; raise it.", _MAX_DETECTIONS)


def _matched_images(decisions: Decisions, labels: Sequence[TrueBoxes]) -> MatchedImages:
    return MatchedImages([frames[0] if frames else NOTHING_FOUND for frames in decisions], labels)


def _metrics_of(precisions: NDArray[np.float64]) -> Metrics:
    """Takes the AP at each IoU threshold, from 0.5 up."""
    return {"ap": float(precisions.mean()), "ap50": float(precisions[0])}


def _counted(names: Sequence[str]) -> str:
    return join_first(f"{count} {name}" for name, count in sorted(Counter(names).items())) or "nothing"

"""A class for each pixel. The network returns a logit for each class on a grid, which may be coarser than its input."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deploykit.common.core.annotations import VOID, ClassMap, TrueMask
from deploykit.common.core.geometry import Framing, by_source
from deploykit.common.core.outputs import LOGITS, Outputs
from deploykit.common.core.preprocessing import Tiling
from deploykit.common.tasks.base import Decisions, Metrics, Scorecard, Shown, Task
from deploykit.common.tasks.comparisons import Agreement, Comparison, ExpectedLoss, WholeSetMetric
from deploykit.common.tasks.drawing import Canvas, colour_of, mask_as_png, palette
from deploykit.common.tasks.masks import Borders, PackedMasks, PixelCounts, class_map, pixel_counts
from deploykit.common.tasks.scores import Scores, best_classes, logit
from deploykit.common.tasks.tiles import blend_masks
from deploykit.errors import UsageError
from deploykit.results import Prediction, Result
from deploykit.spelling import flag

_SAME_PIXELS = 0.98  # two models never draw every border alike
_USUAL_ERROR = 0.2  # how far a good model's masks are from the true ones, as 1 - Dice's coefficient
_NEAR_CHANCE_MIOU = 0.1  # with many classes, guessing scores even less
_MASKS_TO_RENUMBER = 16


class Segmentation(Task):
    """The answer for a row is its logits. That for an input is its mask, or a stack of them for a video."""

    name = "segmentation"
    main_metric = "miou"
    label_kind = "mask"
    draws = True
    has_masks = True
    tiling = Tiling()

    @property
    def served(self) -> dict[str, tuple[int, ...]]:
        return {"mask": (-1, -1)}

    def answers(self, outputs: Outputs) -> list[Scores]:
        logits = outputs[LOGITS]
        if self.meaning.width == 1:  # it is the positive class's, against a background at even odds
            logits = np.concatenate([np.full_like(logits, 0.5 if self._gives_scores else 0), logits], axis=1)
        return list(logits)

    def merge(
        self, answers: Iterable[Scores | Borders], framings: Sequence[Framing] = (), frames: Sequence[int] | None = None
    ) -> ClassMap:
        rows = iter(answers)
        if framings:
            masks = [self._of_one_frame(rows, own) for own in by_source(framings)]
        else:
            masks = [self._mask(answer, None) for answer in rows]
        return masks[0] if len(masks) == 1 and frames is None else _of_frames(masks)

    def _of_one_frame(self, rows: Iterator[Any], framings: Sequence[Framing]) -> ClassMap:
        if not framings[0].tile:
            return self._mask(next(rows), framings[0])
        return blend_masks(map(self._at_threshold, islice(rows, len(framings))), framings)

    def _mask(self, answer: Scores | Borders, framing: Framing | None) -> ClassMap:
        if isinstance(answer, Borders):
            return answer.class_map(framing) if framing else answer.winners.astype(np.int16)
        logits = self._at_threshold(answer)
        return class_map(logits, framing) if framing else logits.argmax(axis=0).astype(np.int16)

    @property
    def _gives_scores(self) -> bool:
        return bool(self.meaning.final_activation) or self.meaning.score == "none"

    def _at_threshold(self, logits: Scores) -> Scores:
        """Moves the first of two classes, so that the second wins wherever its score is above the threshold."""
        threshold = self.meaning.threshold
        if threshold is None:
            return logits
        background = np.full_like(logits[0], threshold) if self._gives_scores else logits[0] + logit(threshold)
        return np.stack([background, logits[1]])

    def show(self, answers: Sequence[ClassMap], topk: int) -> list[Shown]:
        return [Shown(self._largest_classes(masks, topk), mask=self._unsigned(masks)) for masks in answers]

    def show_only(self, answers: Sequence[ClassMap], topk: int | None, classes: Collection[int]) -> list[Shown]:
        """Makes the pixels of the other classes void."""

        def chosen(masks: ClassMap) -> ClassMap:
            if masks.dtype == object:
                return _of_frames([chosen(each) for each in masks])
            return np.where(np.isin(masks, list(classes)), masks, VOID)

        return super().show_only([chosen(masks) for masks in answers], topk, classes)

    def _largest_classes(self, masks: ClassMap, count: int) -> tuple[Prediction, ...]:
        labels = self.classes.labels
        frames = list(masks) if masks.dtype == object else [masks]
        shares = _pixels_of_each_class(frames, len(labels)) / sum(each.size for each in frames)
        largest = best_classes(shares[None], count)[0].tolist()
        return tuple(Prediction(index, labels[index], float(shares[index])) for index in largest if shares[index])

    def _unsigned(self, masks: ClassMap) -> NDArray[Any]:
        """Converts masks to an unsigned type, in which VOID becomes the largest value."""
        if masks.dtype == object:
            return _of_frames([self._unsigned(each) for each in masks])
        return masks.astype(np.uint8 if len(self.classes.labels) <= 255 else np.uint16)

    def draw(self, canvas: Canvas, result: Result, position: int) -> None:
        mask = _mask_of_each_frame(result)[position]
        is_seen = mask != np.iinfo(mask.dtype).max
        canvas.overlay(palette(len(self.classes.labels))[mask * is_seen] * is_seen[..., None])
        for rank, entry in reversed(list(enumerate(result.predictions))):
            canvas.caption(f"{entry.label} {entry.score:.0%}", 0, rank * canvas.line_height, colour_of(entry.index))

    def masks_as_png(self, result: Result) -> list[bytes]:
        return list(map(mask_as_png, _mask_of_each_frame(result)))

    def as_array(self, answers: Sequence[ClassMap]) -> NDArray[np.float32]:
        if any(masks.ndim != 2 for masks in answers):
            raise UsageError("A tensor holds one mask for each input, and a video has several; send its frames.")
        return _stacked(answers).astype(np.float32)

    def decide(self, answers: Sequence[ClassMap]) -> list[PackedMasks]:
        return [PackedMasks(_stacked(list(masks)) if masks.dtype == object else masks) for masks in answers]

    def picture_of(self, decision: PackedMasks) -> Shown:
        return self.show([decision.unpacked()], topk=len(self.classes.labels))[0]

    def agree(self, first: PackedMasks, second: PackedMasks) -> bool:
        return _equal_pixels(first, second) >= _SAME_PIXELS

    def metrics(self, decisions: Decisions, labels: Sequence[TrueMask]) -> Metrics:
        counts = self._counts(decisions, labels)
        if not counts.labelled.any():
            return {}
        return {"miou": counts.miou(), "pixel_accuracy": float(counts.right.sum() / counts.labelled.sum())}

    def by_class(self, decisions: Decisions, labels: Sequence[TrueMask]) -> dict[int, Scorecard]:
        counts = self._counts(decisions, labels)
        return {
            index: Scorecard.of(decisions, np.flatnonzero(counts.labelled[:, index]), {"iou": iou})
            for index, iou in counts.ious().items()
        }

    def _counts(self, decisions: Decisions, labels: Sequence[TrueMask]) -> PixelCounts:
        """Counts the pixels, with a row for each input. One that failed has no pixel right."""
        classes, rows = len(self.classes.labels), []
        for decision, label in zip(decisions, labels, strict=True):
            if decision is None:
                truth = label.read()
                rows.append(pixel_counts(np.full_like(truth, VOID), truth, classes))
            else:
                rows.append(decision.counts_against(label, classes))
        return PixelCounts(*np.stack(rows, axis=1))

    def compare_on_labels(
        self, ours: Decisions, theirs: Decisions, labels: Sequence[TrueMask], their_task: Task
    ) -> list[Comparison]:
        our_counts, their_counts = self._counts(ours, labels), self._counts(theirs, labels)
        if not their_counts.right.any():
            return []
        regions = int(np.count_nonzero(their_counts.labelled))  # each class in each image
        return [WholeSetMetric("mIoU", our_counts.miou, their_counts.miou, len(labels), rarest=regions)]

    def compare_without_labels(self, ours: Decisions, theirs: Decisions) -> list[Agreement]:
        """Measures equal pixels, and the overlap of the smaller classes, whose loss equal pixels would hide."""
        equal, overlaps = [], []
        for own, other in zip(ours, theirs, strict=True):
            if other is not None:
                equal.append(0 if own is None else _equal_pixels(own, other))
                overlaps.append(0 if own is None else self._overlap_beside_largest(own, other))
        agreements = [Agreement("equal pixels", equal)]
        if known := [overlap for overlap in overlaps if not np.isnan(overlap)]:
            agreements.append(Agreement("foreground overlap", known))
        return agreements

    def _overlap_beside_largest(self, ours: PackedMasks, theirs: PackedMasks) -> float:
        """Returns Dice's coefficient of all classes but the reference's largest, which is usually the background."""
        counts = pixel_counts(ours.unpacked(), theirs.unpacked(), len(self.classes.labels))
        right, labelled, predicted = np.delete(counts, counts.labelled.argmax(), axis=1).sum(axis=1)
        return float(2 * right / (labelled + predicted)) if labelled + predicted else np.nan

    def is_near_chance(self, metrics: Metrics, labels: Sequence[TrueMask]) -> bool:
        chance = 1 / len(self.classes.labels)  # the most that one class for all pixels can score
        return metrics.get("miou", 1) < max(chance, _NEAR_CHANCE_MIOU)

    def doubt_about_labels(self, decisions: Decisions, labels: Sequence[TrueMask]) -> str | None:
        """Raises UsageError if the model's answers show that the masks are numbered in the other way."""
        answered = [(own, label) for own, label in zip(decisions, labels, strict=True) if own is not None]
        count, as_read, renumbered = len(self.classes.labels), [], []
        for decision, label in answered[:: max(1, len(answered) // _MASKS_TO_RENUMBER)]:
            if (truth := label.read_renumbered()) is not None:
                as_read.append(decision.counts_against(label, count))
                renumbered.append(pixel_counts(decision.unpacked(), truth, count))
        if renumbered:
            own, other = (PixelCounts(*np.stack(rows, axis=1)) for rows in (as_read, renumbered))
            well_found = sum(iou > 0.5 for iou in other.ious().values())  # a model that is blind also finds one class
            if well_found > 1 and other.miou() > 2 * own.miou():
                raise UsageError(
                    f"The model's mIoU on these masks is {own.miou():.1%}, and {other.miou():.1%} if their "
                    "values are shifted by one; "
                    f"turn {flag('reduce_labels')} on if classes count from 1, or off if from 0."
                )
        return super().doubt_about_labels(decisions, labels)

    def expected_loss(self, ours: Sequence[PackedMasks], theirs: Sequence[PackedMasks]) -> ExpectedLoss:
        """Estimates the loss from the masks' difference, which adds to the model's own error by its square."""
        overlaps = np.array([self._overlap_beside_largest(*pair) for pair in zip(ours, theirs, strict=True)])
        errors = np.hypot(_USUAL_ERROR, 1 - np.nan_to_num(overlaps))
        losses = np.minimum((errors - _USUAL_ERROR) / (1 - _USUAL_ERROR), 1)
        return ExpectedLoss.of("mIoU", losses, ~np.isnan(overlaps))

    def describe(self, decision: PackedMasks, reference: PackedMasks) -> str:
        return f"{_equal_pixels(decision, reference):.1%} equal pixels"

    def describe_label(self, label: TrueMask, names: Sequence[str]) -> str:
        return ""


def _mask_of_each_frame(result: Result) -> list[NDArray[Any]]:
    assert result.mask is not None
    return [result.mask] if result.mask.ndim == 2 else list(result.mask)


def _stacked(masks: Sequence[ClassMap]) -> ClassMap:
    """Stacks masks, and fills up the smaller ones with VOID at the right and the bottom."""
    stack = np.full((len(masks), *np.max([mask.shape for mask in masks], axis=0)), VOID, np.int16)
    for place, mask in zip(stack, masks, strict=True):
        place[: mask.shape[0], : mask.shape[1]] = mask
    return stack


def _pixels_of_each_class(masks: Sequence[ClassMap], classes: int) -> NDArray[np.int64]:
    """Counts runs of equal pixels, a part at a time, since NumPy needs eight bytes for each thing that it counts."""
    counts = np.zeros(classes, np.int64)
    for mask in masks:
        for part in np.array_split(mask.ravel(), 1 + mask.size // 2**20):
            starts = np.append(0, np.flatnonzero(part[1:] != part[:-1]) + 1)
            values, lengths = part[starts], np.diff(starts, append=len(part))
            counts += np.bincount(values[values != VOID], lengths[values != VOID], classes).astype(np.int64)
    return counts


def _of_frames(masks: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Returns a video's masks with the frame as the first axis. If their sizes differ, it is an array of objects."""
    if len({mask.shape for mask in masks}) == 1:
        return np.stack(masks)
    return np.fromiter(masks, object)


def _equal_pixels(first: PackedMasks, second: PackedMasks) -> float:
    return float((first.unpacked() == second.unpacked()).mean())

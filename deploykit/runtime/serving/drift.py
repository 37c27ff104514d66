"""Counts a model's answers, and tells whether the latest fall as they did when the bundle was measured.

Each class, each decile of the score and of the input's brightness, and a cascade's handing on has a share among the
latest answers, and one in the bundle's profile. Both are samples, so they are compared by their log-likelihood ratio.
By Chernoff's bound, chance alone takes that over t at most about 2 exp(-t) of the time. The limit is the t at which all
shares, over all looks, raise a false alarm in at most `_FALSE_ALARMS` of the runs of 10,000 independent answers.
"""

import logging
import threading
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Iterator
from itertools import accumulate

import numpy as np
from numpy.typing import ArrayLike

from deploykit.common.host.textfiles import printable
from deploykit.errors import shortened
from deploykit.runtime.checks.evaluation import Lead
from deploykit.runtime.inference.cascade import Cascade
from deploykit.runtime.serving.metrics import Sample

log = logging.getLogger(__name__)

_WINDOW, _LOOK_EVERY = 500, 50
_FALSE_ALARMS = 0.01
_MOST_CLASSES = 50
_TENTHS = [tenth / 10 for tenth in range(1, 10)]


class DriftWatch:
    """Safe to share between threads."""

    def __init__(self, cascade: Cascade) -> None:
        manifest, self._names = cascade.manifest, cascade.task.classes.labels
        self._last_variant = manifest.last_variant if len(cascade.variants) > 1 else None
        self._profile = None
        if accuracy := manifest.accuracy:
            is_same_cascade = (accuracy.handed_on is None) == (self._last_variant is None)
            if is_same_cascade and accuracy.threshold == cascade.task.threshold:
                self._profile = accuracy.profile
        if not self._profile:
            log.info("Drift is not watched until `deploykit verify DATA --save` measures the bundle as it is served.")
        self._expected = Counter(self._profile.classes if self._profile else {})
        commonest = sorted(range(len(self._names)), key=lambda index: -self._expected[index])
        self._shown = [-1, *commonest[:_MOST_CLASSES]]
        self._edges = list(dict(self._profile.confidence)) if self._profile else _TENTHS

        self._lock = threading.Lock()
        self._latest: deque[Lead] = deque(maxlen=_WINDOW)
        self._classes, self._buckets, self._sum_of_scores = Counter[int](), [0] * (len(self._edges) + 1), 0.0
        self._handed_on = 0
        self.drift: dict[str, float] = {}
        """For each kind of share, the largest ratio over its limit. Above 1 it is no chance."""

    def count(self, lead: Lead) -> None:
        with self._lock:
            self._latest.append(lead)
            self._classes[lead.class_index] += 1
            self._buckets[bisect_left(self._edges, lead.score)] += 1
            self._sum_of_scores += lead.score
            self._handed_on += lead.variant == self._last_variant
            if sum(self._buckets) % _LOOK_EVERY == 0:
                self._look()

    def _look(self) -> None:
        if not self._profile:
            return
        indices, scores, variants, brightness = zip(*self._latest, strict=True)
        latest = Counter(indices)
        classes = latest.keys() | self._expected.keys()
        counts = {
            "classes": [(latest[index], self._expected[index]) for index in classes],
            "confidence": [(np.less_equal(scores, edge).sum(), count) for edge, count in self._profile.confidence],
        }
        if self._profile.brightness and np.isfinite(brightness).all():
            deciles = self._profile.brightness
            counts["brightness"] = [(np.less_equal(brightness, edge).sum(), count) for edge, count in deciles]
        if self._last_variant:
            counts["handed_on"] = [(variants.count(self._last_variant), self._profile.handed_on)]
        comparisons = (len(self._names) + 2 * len(_TENTHS) + 2) * 10_000 / _LOOK_EVERY
        limit, sizes = np.log(2 * comparisons / _FALSE_ALARMS), (len(indices), self._expected.total())
        self.drift = {name: _largest_log_ratio(pairs, sizes) / limit for name, pairs in counts.items()}

    def samples(self) -> Iterator[Sample]:
        """Yields the values of the metrics that `metrics.py` describes."""
        yield from (("drift", "", {"of": name}, value) for name, value in self.drift.items())
        if not self._names:
            return
        with self._lock:
            classes, buckets = self._classes.copy(), list(accumulate(self._buckets))
        yield from (("class_answers", "_total", *each) for each in self._by_class(classes))
        for edge, count in zip([*self._edges, "+Inf"], buckets, strict=True):
            yield "confidence", "_bucket", {"le": str(edge)}, count
        yield from [("confidence", "_count", {}, buckets[-1]), ("confidence", "_sum", {}, self._sum_of_scores)]
        if self._last_variant:
            yield "handed_on", "_total", {}, self._handed_on
        if self._profile:
            total = self._expected.total()
            for labels, count in self._by_class(self._expected):
                yield "expected_class_share", "", labels, count / total
            for edge, count in self._profile.confidence:
                yield "expected_confidence_share", "", {"le": str(edge)}, count / total
            if self._last_variant:
                yield "expected_handed_on_share", "", {}, self._profile.handed_on / total

    def _by_class(self, counts: Counter[int]) -> Iterator[tuple[dict[str, str], int]]:
        for index in self._shown:
            name = "(none)" if index < 0 else shortened(printable(self._names[index]), 100)
            yield {"index": str(index), "class": name}, counts[index]
        yield {"index": "other", "class": "(other)"}, counts.total() - sum(counts[index] for index in self._shown)


def _largest_log_ratio(pairs: ArrayLike, sizes: tuple[int, int]) -> float:
    """Takes pairs of counts out of two samples, and compares a share for each sample with one for both."""
    seen = np.array([pairs, np.subtract(sizes, pairs)], np.float64)
    if_alike = seen.sum(axis=2, keepdims=True) * sizes / sum(sizes)
    return float((seen * np.log(np.maximum(seen, 1e-9) / np.maximum(if_alike, 1e-9))).sum(axis=(0, 2)).max())

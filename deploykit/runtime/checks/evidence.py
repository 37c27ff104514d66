"""Joins what labels show of the float model's level with what all inputs show of the engine's differences from it."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from deploykit.common.bundle.manifest import Manifest
from deploykit.common.bundle.measurements import Accuracy, Differences, Estimate, Level, Profile, worst_of
from deploykit.common.tasks.comparisons import Tally
from deploykit.runtime.checks.evaluation import Lead
from deploykit.runtime.checks.gate import LOSS_FOR_EACH_DIFFERENCE, Measured, gates_on
from deploykit.runtime.checks.intervals import MIN_ACCURACY, rounded_up
from deploykit.runtime.checks.own_metric import OwnMetric
from deploykit.runtime.checks.sequential import Changes, level_range

Classes = frozenset[int]


class Truth(NamedTuple):
    """What is known of one input: which classes it has, `among` those that were looked at. None stands for all."""

    present: Classes = frozenset()
    among: Classes | None = None

    def count_in(self, classes: Classes) -> tuple[int, int]:
        """Returns the least and the most of these classes that the input can have."""
        least = len(classes & self.present)
        return least, least + (0 if self.among is None else len(classes - self.among))


UNKNOWN = Truth(among=frozenset())
Truths = Mapping[bytes, Truth]
"""By the hash of each input. One that was skipped is `UNKNOWN`."""


class Pair(NamedTuple):
    """The classes that the engine and the float model give one input."""

    ours: Classes
    theirs: Classes

    def counted(self, tally: Tally) -> tuple[Classes, Classes]:
        """Returns the engine's classes that count, and the float model's."""
        only = self.ours | self.theirs if tally.only is None else {tally.only}
        return self.ours & only, self.theirs & only

    def change(self, tally: Tally, truth: Truth) -> tuple[float, float]:
        """Returns the least and the most that the engine gains here."""
        ours, theirs = self.counted(tally)
        (least_gained, most_gained), (least_lost, most_lost) = map(truth.count_in, (ours - theirs, theirs - ours))
        further = len(ours) - len(theirs) if tally.of_false else 0  # of these, all that are not right are false
        return least_gained - most_lost - further, most_gained - least_lost - further


def _weight_of_a_class(pairs: Mapping[bytes, Pair]) -> float:
    """All tags count the same, and so little that no input changes the total by more than 1."""
    return 1 / max([1, *(len(classes) for pair in pairs.values() for classes in pair)])


class Pool:
    """Inputs in the order of their hashes, which says nothing of their answers and drops copies."""

    def __init__(self, pairs: Mapping[bytes, Pair], tallies: Sequence[Tally], levels: Mapping[str, Level]) -> None:
        self._digests, self._pairs = sorted(pairs), pairs
        self.differing = {each: row for row, each in enumerate(self._digests) if pairs[each].ours != pairs[each].theirs}
        self._weight = _weight_of_a_class(pairs)
        self._given, self.levels = {}, {}
        for tally in tallies:
            given = self._weight * np.array([len(pairs[each].counted(tally)[1]) for each in self._digests])
            self._given[tally] = given
            self.levels[tally] = level_range(levels.get(tally.metric), None if tally.only is None else given.mean())

    def judge(self, truths: Truths, keep: float) -> tuple[list[Estimate], Differences]:
        waiting = [row for digest, row in self.differing.items() if digest not in truths]
        labelled = [row for digest, row in self.differing.items() if truths.get(digest, UNKNOWN) != UNKNOWN]
        size, estimates, forecasts = len(self._digests), [], []
        for tally, levels in self.levels.items():
            changes = self._changes(tally, truths)
            low, high = changes.kept(levels)
            # Those without a label are taken to fall as the others did. Only the interval judges.
            usual = (changes.worst[labelled].sum() - LOSS_FOR_EACH_DIFFERENCE) / (len(labelled) + 1)
            change = changes.worst[labelled].sum() + usual * (len(self.differing) - len(labelled))
            value = np.clip(1 + change / max(changes.given.sum() * np.mean(levels), 1), low, high)
            named = {"measure": f"{tally.metric} kept", "metric": tally.metric}
            estimates.append(Estimate(kind="kept", **named, value=value, interval=(low, high), wanted=keep))
            if estimates[-1].verdict == "warn":
                forecasts.append(self._forecast(tally, changes, (1 - keep) * levels[0], waiting))
        needed, to_label = max(forecasts) if worst_of(estimates).verdict == "warn" else (np.inf, 0)
        found = Differences(inputs=size, differing=len(self.differing), labelled=len(labelled))
        if np.isfinite(needed):
            more = rounded_up(needed) if needed > size else None
            found = found.model_copy(update={"to_label": to_label, "inputs_to_decide": more})
        return estimates, found

    def _forecast(self, tally: Tally, changes: Changes, allowed: float, waiting: Sequence[int]) -> tuple[float, int]:
        """Estimates the inputs and the further labels that would pass, if half of those labels show a loss."""
        size = len(self._digests)
        needed = changes.inputs_to_pass(allowed, min(waiting, default=size), self._changes(tally, {}))
        beyond = max(0, min(needed, 1e9) - size) * len(self.differing) / size
        by_betting = sum(row <= needed for row in waiting) + round(beyond)
        by_count = math.ceil(2 * changes.excess_losses(allowed))
        return (size, by_count) if 0 < by_count <= min(by_betting, len(waiting)) else (needed, by_betting)

    def _changes(self, tally: Tally, truths: Truths) -> Changes:
        worst, best = np.zeros((2, len(self._digests)))
        for digest, row in self.differing.items():
            worst[row], best[row] = self._pairs[digest].change(tally, truths.get(digest, UNKNOWN))
        return Changes(self._weight * worst, self._weight * best, self._given[tally])


class Evidence:
    """All that one engine was measured on, without the inputs that the model was fitted on.

    Args:
        manifest: The bundle's. Where the data has no labels, its stored accuracy gives the float model's level.
        parts: Each measurement, with the hashes of its inputs that count, by position. The first gives the metrics.
        metric: The user's own, which the differences say nothing of.
    """

    def __init__(
        self, manifest: Manifest, parts: Sequence[tuple[Measured, Mapping[int, bytes]]], metric: OwnMetric | None = None
    ) -> None:
        self.measured, self.digests = parts[0]
        self._limits, task = manifest.gate, self.measured.engine.task
        self.pairs: dict[bytes, Pair] = {}
        self._truths: dict[bytes, Truth] = {}
        leads: dict[bytes, Lead] = {}
        for measured, digests in parts:
            ours, theirs, labels = measured.engine, measured.reference, measured.data.labels
            leads |= {digest: ours.leads[position] for position, digest in digests.items() if position in ours.leads}
            for position in digests.keys() & theirs.leads if task.tallies else ():
                digest = digests[position]
                self.pairs[digest] = Pair(*(task.classes_of(run.decisions[position]) for run in (ours, theirs)))
                if labels is not None:
                    present = np.flatnonzero(labels[position]) if task.label_kind == "tags" else [labels[position]]
                    self._truths[digest] = Truth(frozenset(map(int, present)))

        accuracy, stored = self.measured.accuracy, manifest.accuracy
        levels = {tally.metric: self._level(tally) for tally in task.tallies if self._truths}
        if stored and stored.threshold == accuracy.threshold:
            levels = levels or stored.levels
        answered = self.measured.reference.leads.keys()
        verdicts = [gate.verdict for gate in accuracy.gates if accuracy.verdict == "pass" or gate.against == "baseline"]
        overlap = len(answered - self.digests.keys())
        unfitted = sorted(answered & self.digests.keys())
        counted = list({self.digests[position]: position for position in unfitted}.values())
        if 0 < len(counted) < len(answered) and accuracy.verdict != "fail" and "pass" in verdicts:
            accuracy = _with_gates(accuracy, gates_on(self.measured, counted, self._limits, metric))
        profile = _profile(list(leads.values()), manifest.last_variant)
        self._accuracy = accuracy.model_copy(update={"overlap": overlap, "levels": levels, "profile": profile})
        is_judged = self.pairs and not metric and self.measured.engine is not self.measured.reference
        self.pool = Pool(self.pairs, task.tallies, levels) if is_judged else None

    def accuracy(self, answers: Truths | None = None) -> Accuracy:
        """Gives the verdict, with the `answers` of a review if there was one."""
        accuracy = self._accuracy
        if self.pool is None or any(gate.kind == "agreement" for gate in accuracy.gates):
            return accuracy
        joined, differences = self.pool.judge({**self._truths, **(answers or {})}, self._limits.kept)
        is_decided = worst_of(joined).verdict != "warn"
        # Agreement alone passes only on the assumption that float is right half of the time, which labels may refute.
        is_refuted = accuracy.gate.kind == "bound" and min(self.pool.levels.values())[0] < MIN_ACCURACY
        adds_to_it = is_decided or (differences.labelled and accuracy.verdict != "pass") or is_refuted
        if adds_to_it and len(self._truths) < len(self.pairs):
            rough = () if is_decided else ("expected",)
            standing = [
                gate
                for gate in accuracy.gates
                if gate.against == "baseline" or gate.kind in rough or (gate.kind == "kept" and gate.verdict == "fail")
            ]
            accuracy = _with_gates(accuracy, [*joined, *standing])
        if accuracy.verdict == "pass" or accuracy.gate.against == "baseline":  # a review would add nothing
            differences = differences.model_copy(update={"to_label": None, "inputs_to_decide": None})
        return accuracy.model_copy(update={"differences": differences})

    def _level(self, tally: Tally) -> Level:
        given, right, weight = 0.0, 0.0, _weight_of_a_class(self.pairs)
        for digest, truth in self._truths.items():
            _, theirs = self.pairs[digest].counted(tally)
            given += weight * len(theirs)
            right += weight * len(theirs & truth.present)
        return Level(len(self._truths), given, right)


def _with_gates(accuracy: Accuracy, gates: Sequence[Estimate]) -> Accuracy:
    return accuracy.model_copy(update={"gates": tuple(gates), "gate": worst_of(gates)})


def _profile(leads: Sequence[Lead], last_variant: str) -> Profile | None:
    if not leads:
        return None
    return Profile(
        classes=dict(Counter(lead.class_index for lead in leads).most_common()),
        confidence=_deciles([lead.score for lead in leads]),
        brightness=_deciles([lead.brightness for lead in leads]),
        handed_on=sum(lead.variant == last_variant for lead in leads),
    )


def _deciles(values: Sequence[float]) -> tuple[tuple[float, int], ...]:
    edges = {float(f"{edge:.6g}") for edge in np.quantile(values, np.arange(1, 10) / 10) if np.isfinite(edge)}
    return tuple((edge, int(np.less_equal(values, edge).sum())) for edge in sorted(edges))

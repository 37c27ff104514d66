"""The accuracy gate: the graph that will ship, in its own precision, against the float graph on the same files."""

from collections.abc import Sequence
from dataclasses import dataclass

from deploykit.bundle.measurements import Accuracy
from deploykit.bundle.reader import Bundle
from deploykit.checks.evaluation import Ranking, is_near_chance, rank, score, warn_of_doubtful_labels
from deploykit.checks.intervals import agreement_gate, kept_gate
from deploykit.checks.pairings import open_gated_engine, open_reference_engine
from deploykit.core.limits import Limits
from deploykit.datasets.dataset import Dataset
from deploykit.errors import DeploykitError
from deploykit.host.machine import Device
from deploykit.inference.cascade import Pipeline
from deploykit.inference.workers import Workers
from deploykit.media.registry import open_frontend
from deploykit.runtimes.base import Runtime


@dataclass(frozen=True)
class Measured:
    accuracy: Accuracy
    rankings: Sequence[Ranking]
    float_rankings: Sequence[Ranking]


def measure(bundle: Bundle, data: Dataset, device: Device, float_rankings: Sequence[Ranking] | None = None) -> Measured:
    """`float_rankings` of an earlier call spare the float pass."""
    engine, labels, class_count = open_gated_engine(bundle, device), data.labels, len(bundle.manifest.classes.labels)
    rankings = _rank(engine, data)
    if float_rankings is None:
        is_float = engine.precision == "float32"
        float_rankings = rankings if is_float else _rank(open_reference_engine(bundle, engine.device), data)
        if labels is not None:
            warn_of_doubtful_labels("The float model", float_rankings, labels, class_count)

    # An input that only the engine fails on, by an output that is not finite, counts against it.
    same = [ours[:1] == theirs[:1] for ours, theirs in zip(rankings, float_rankings, strict=True) if theirs]
    if not same:
        raise DeploykitError(f"None of the {len(data)} inputs of {data.path} gave an answer.")
    accuracy = Accuracy(
        count=len(data),
        failed=len(data) - len(same),
        graph=engine.graph,
        runtime=engine.name,
        device=str(engine.device),
        precision=engine.precision,
        top1_agreement=sum(same) / len(same),
        gate=agreement_gate(same, bundle.manifest.gate),
    )
    if labels is not None:
        ours, theirs = score(rankings, labels), score(float_rankings, labels)
        gate = accuracy.gate
        if theirs.top1:
            gate = kept_gate(_right(rankings, labels), _right(float_rankings, labels), bundle.manifest.gate)
        with_labels = {"top1": ours.top1, "top5": ours.top5, "float_top1": theirs.top1, "float_top5": theirs.top5}
        near_chance = is_near_chance(theirs.top1, class_count)
        accuracy = accuracy.model_copy(update=with_labels | {"gate": gate, "float_near_chance": near_chance})
    return Measured(accuracy, rankings, float_rankings)


def _rank(engine: Runtime, data: Dataset) -> list[Ranking]:
    frontend = open_frontend(engine.manifest, "auto", engine.device, Limits())
    workers = Workers(Pipeline(engine.manifest, frontend, engine))
    try:
        return rank(workers.stream, data, engine.precision)
    finally:
        workers.close(cancel=True)


def _right(rankings: Sequence[Ranking], labels: Sequence[int]) -> list[bool]:
    return [ranking[:1] == (label,) for ranking, label in zip(rankings, labels, strict=True)]

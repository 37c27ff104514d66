"""What `/metrics` gives. No label takes a client's text, so the number of series is bounded."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector
from prometheus_client.registry import Collector

Sample = tuple[str, str, dict[str, str], float]
"""A key of `_OF_EACH_MODEL`, the suffix of the series, its labels and its value."""

_OF_EACH_MODEL = {
    "class_answers": ("counter", "Results, by their first class."),
    "confidence": ("histogram", "The score of each result's first class."),
    "handed_on": ("counter", "Answers of a cascade that needed the full model."),
    "drift": ("gauge", "Above 1, the latest inputs are not like those that the bundle was measured on."),
    **{
        f"expected_{name}": ("gauge", "The share when the bundle was measured.")
        for name in ("class_share", "confidence_share", "handed_on_share", "agreement")
    },
}


@dataclass(frozen=True)
class OfEachModel(Collector):
    """Joins the metrics that the models keep themselves, so that those of a version go when it is replaced."""

    gather: Callable[[], Iterable[Sample]]

    def collect(self) -> Iterable[Metric]:
        families = {key: Metric(f"deploykit_{key}", about, kind) for key, (kind, about) in _OF_EACH_MODEL.items()}
        for key, suffix, labels, value in self.gather():
            families[key].add_sample(f"deploykit_{key}{suffix}", labels, value)
        return families.values()


class ServerMetrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        counter = partial(Counter, registry=self.registry)
        gauge = partial(Gauge, registry=self.registry)
        histogram = partial(Histogram, registry=self.registry)
        self.requests = counter("deploykit_requests", "Answered requests.", ["route", "status"])
        self.seconds = histogram("deploykit_request_seconds", "From headers to answer.", ["route"])
        self.inputs = counter("deploykit_inputs", "Photos and videos.", ["outcome"])
        self.answers = counter("deploykit_answers", "Answered photos and videos.", ["model", "version", "variant"])
        self.batches = histogram("deploykit_batch_size", "Inputs run together.", buckets=(1, 2, 4, 8, 16, 32, 64))
        self.queued = gauge("deploykit_queued_inputs", "Uploading, waiting or running.")
        self.held_bytes = gauge("deploykit_bytes_in_flight", "Of bodies and answers.")
        self.serving = gauge("deploykit_model_info", "1 for what serves now.", ["model", "version"])
        self.loads = counter("deploykit_loads", "Loads after the start.", ["model", "outcome"])
        self.audits = counter("deploykit_audits", "Inputs chosen to run in float too.", ["model", "version", "outcome"])
        self.dropped_lines = counter("deploykit_dropped_log_lines", "Lines of the log that nobody read in time.")

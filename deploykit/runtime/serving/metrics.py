"""What `/metrics` gives. No label takes a client's text, so the number of series is bounded."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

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
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("deploykit_requests", "Answered requests.", ["route", "status"], registry=registry)
        self.seconds = Histogram("deploykit_request_seconds", "From headers to answer.", ["route"], registry=registry)
        self.inputs = Counter("deploykit_inputs", "Photos and videos.", ["outcome"], registry=registry)
        self.answers = Counter(
            "deploykit_answers", "Answered photos and videos.", ["model", "version", "variant"], registry=registry
        )
        self.batches = Histogram(
            "deploykit_batch_size", "Inputs run together.", buckets=(1, 2, 4, 8, 16, 32, 64), registry=registry
        )
        self.queued = Gauge("deploykit_queued_inputs", "Uploading, waiting or running.", registry=registry)
        self.held_bytes = Gauge("deploykit_bytes_in_flight", "Of bodies and answers.", registry=registry)
        self.serving = Gauge("deploykit_model_info", "1 for what serves now.", ["model", "version"], registry=registry)
        self.loads = Counter("deploykit_loads", "Loads after the start.", ["model", "outcome"], registry=registry)
        self.audits = Counter(
            "deploykit_audits", "Inputs chosen to run in float too.", ["model", "version", "outcome"], registry=registry
        )
        self.dropped_lines = Counter(
            "deploykit_dropped_log_lines", "Lines of the request log that nobody read in time.", registry=registry
        )

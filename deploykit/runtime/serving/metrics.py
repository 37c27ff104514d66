"""What `/metrics` gives. No label takes a client's text, so the number of series is bounded."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector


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
        self.dropped_lines = Counter(
            "deploykit_dropped_log_lines", "Lines of the request log that nobody read in time.", registry=registry
        )

"""What all routes share: the models, the places in the queue, the metrics and the log."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from deploykit.runtime.inference.cascade import Cascade
from deploykit.runtime.serving.budgets import Budgets
from deploykit.runtime.serving.metrics import OfEachModel, ServerMetrics
from deploykit.runtime.serving.request_log import RequestLog
from deploykit.runtime.serving.rollout import Slot
from deploykit.runtime.serving.served_model import ServedModel
from deploykit.runtime.serving.settings import RefusedError, ServerSettings
from deploykit.runtime.serving.uploads import remove_abandoned_uploads


class Service:
    """Making one loads each of the `bundles` under its name, and raises if any of them fails."""

    def __init__(
        self, bundles: Mapping[str, Path], open_cascade: Callable[[Path], Cascade], settings: ServerSettings
    ) -> None:
        self.settings = settings
        self.draining = False
        self.budgets = Budgets(settings)
        self.metrics = ServerMetrics()
        self.metrics.queued.set_function(lambda: self.budgets.inputs.taken)
        self.metrics.held_bytes.set_function(lambda: self.budgets.bytes_taken)

        def load(name: str, path: Path) -> ServedModel:
            return ServedModel(name, open_cascade(path), settings, self.budgets, self.metrics)

        self.slots = {name: Slot(path, partial(load, name), self.metrics) for name, path in bundles.items()}
        of_models = OfEachModel(lambda: [each for slot in self.slots.values() for each in slot.current.samples()])
        self.metrics.registry.register(of_models)
        self.log = RequestLog(settings.log_format, self.metrics.dropped_lines.inc)
        remove_abandoned_uploads()

    def slot(self, name: str | None = None) -> Slot:
        """Finds a model, by default the first. A client's `name` is only ever looked up, and never taken for a path."""
        if name is None:
            return next(iter(self.slots.values()))
        if name not in self.slots:
            raise RefusedError(404, f"There is no such model; this server has {', '.join(self.slots)}.")
        return self.slots[name]

    def close(self) -> None:
        for slot in self.slots.values():
            slot.close()
        self.log.close()

"""Runs a share of the live inputs through the float model as well, on a core that no request needs."""

import os
import random
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from queue import Full, Queue
from typing import IO

from prometheus_client import Counter

from deploykit.common.bundle.reader import Bundle
from deploykit.common.host.cancellation import Cancellation, Cancelled
from deploykit.common.host.machine import CPU
from deploykit.common.tasks.base import Answer
from deploykit.errors import UsageError
from deploykit.runtime.engines.onnxruntime import OnnxRuntime
from deploykit.runtime.engines.registry import load
from deploykit.runtime.engines.self_check import self_check
from deploykit.runtime.engines.tuning import Tuning
from deploykit.runtime.inference.cascade import Answered, Cascade
from deploykit.runtime.media.source import Encoded, open_encoded
from deploykit.runtime.serving.budgets import Places
from deploykit.runtime.serving.settings import ServerSettings

OUTCOMES = ("same", "different", "dropped")
_MOST_WAITING = 16
_LARGEST_BYTES = 32 * 10**6
_LOWEST_PRIORITY = 19
_PAUSE_SECONDS = 0.05


class Audit:
    """Counts each chosen input in one of `counters`, by `OUTCOMES`. It waits while `inputs` keep every lane busy."""

    def __init__(
        self, cascade: Cascade, settings: ServerSettings, inputs: Places, counters: Mapping[str, Counter]
    ) -> None:
        bundle = Bundle(cascade.engine.graph.file.unchecked_path.parent, cascade.manifest)
        if bundle.manifest.reference is None:
            raise UsageError(
                f"--audit needs the float graph, and {bundle.folder} was packed without it; serve the whole bundle."
            )
        # With one thread, ONNX Runtime works on its caller's, and so at that thread's priority.
        engine = load(OnnxRuntime, bundle.reference, CPU, Tuning(threads=1, streams=1, batch_size=1))
        self_check(bundle, engine)
        self._float = Cascade.of_one(bundle, engine, "cpu", settings.limits)
        self._share, self._inputs, self._lanes, self._counters = settings.audit, inputs, cascade.engine.lanes, counters
        self._waiting: Queue[tuple[IO[bytes], Answer, float | None]] = Queue(_MOST_WAITING)
        self._closing = Cancellation()
        self._worker = threading.Thread(target=self._work, daemon=True)
        self._worker.start()

    def offer(self, source: Encoded, answer: Answer, threshold: float | None) -> None:
        """Never waits. An upload on disk is only opened, which keeps it after its request has removed it."""
        if random.random() < self._share:
            try:
                self._waiting.put_nowait((open_encoded(source), answer, threshold))
            except (Full, OSError):
                self._counters["dropped"].inc()

    def close(self) -> None:
        self._closing.cancel()
        self._worker.join()

    def _work(self) -> None:
        if sys.platform == "linux":  # elsewhere a priority is the whole process's
            with suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), _LOWEST_PRIORITY)
        while not self._closing.cancelled:
            if self._waiting.empty() or self._inputs.taken >= self._lanes:
                time.sleep(_PAUSE_SECONDS)
                continue
            outcome = "dropped"
            with suppress(Cancelled, Exception):  # whatever goes wrong with one input, the audit goes on
                outcome = self._closing.run(self._compare, *self._waiting.get())
            self._counters[outcome].inc()

    def _compare(self, file: IO[bytes], ours: Answer, threshold: float | None) -> str:
        with file:
            content = file.read(_LARGEST_BYTES + 1)
        cascade = self._float.with_threshold(threshold)
        if len(content) > _LARGEST_BYTES or not isinstance(theirs := next(cascade.answer([content])), Answered):
            return "dropped"
        return "same" if cascade.task.agree(*cascade.task.decide([ours, theirs.answer])) else "different"

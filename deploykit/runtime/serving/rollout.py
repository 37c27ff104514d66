"""Replaces a model by a new version of its bundle, without failing a request."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from deploykit.common.bundle.manifest import MANIFEST_FILE
from deploykit.common.bundle.reader import own_file_names
from deploykit.common.host.memory import return_freed_memory
from deploykit.errors import BundleError, DeploykitError, first_line
from deploykit.runtime.serving.metrics import ServerMetrics
from deploykit.runtime.serving.request_log import RequestRecord
from deploykit.runtime.serving.served_model import ServedModel

log = logging.getLogger(__name__)


class Slot:
    """A model's name, and the version that answers under it now. After making it, use it from the event loop only."""

    def __init__(self, path: Path, load: Callable[[Path], ServedModel], metrics: ServerMetrics) -> None:
        self._path = path
        self._load = load
        self._metrics = metrics
        self._loading = asyncio.Lock()
        self._requests: Counter[ServedModel] = Counter()
        """For each version that is still open, how many requests hold it."""
        self._tried_files = _state_of_files(path)
        self.current = load(path)
        self.failure: str | None = None
        """Why the last load failed, if it did."""
        self._requests[self.current] = 0
        metrics.serving.labels(self.current.name, self.current.version).set(1)
        for outcome in ("loaded", "failed"):  # an alert on an increase needs the series to start at 0
            metrics.loads.labels(self.current.name, outcome)
        log.info("%s is version %s.", self.current.name, self.current.version)

    @contextmanager
    def hold(self, record: RequestRecord) -> Iterator[ServedModel]:
        """Yields the current version, which stays open until the block ends, and notes it in the request's record."""
        model = self.current
        record.model, record.version = model.name, model.version
        self._requests[model] += 1
        try:
            yield model
        finally:
            self._requests[model] -= 1
            self._close_if_unused(model)

    async def reload(self) -> str | None:
        """Loads and self-checks the bundle beside the old one, and then swaps. Returns the cause if that fails."""
        async with self._loading:
            name = self.current.name
            self._tried_files = await asyncio.to_thread(_state_of_files, self._path)
            try:
                new = await asyncio.to_thread(self._load, self._path)
            except Exception as error:  # whatever it is, the old version must go on
                is_ours = isinstance(error, DeploykitError)
                cause = str(error) if is_ours else f"{type(error).__name__}: {first_line(error)}."
                self.failure = f"{name} stays at version {self.current.version}, because the load failed. {cause}"
                self._metrics.loads.labels(name, "failed").inc()
                log.error("%s", self.failure)
            else:
                self._swap_in(new)
            return self.failure

    async def watch(self, seconds: float) -> None:
        """Reloads whenever the files have changed and come to rest. It runs until it is cancelled."""
        before = self._tried_files
        while True:
            await asyncio.sleep(seconds)
            now = await asyncio.to_thread(_state_of_files, self._path)
            if now == before and now != self._tried_files:
                await self.reload()
            before = now

    def close(self) -> None:
        for model in self._requests:
            model.close()

    def _swap_in(self, new: ServedModel) -> None:
        old, self.current, self.failure = self.current, new, None
        self._requests[new] = 0
        self._metrics.serving.remove(old.name, old.version)
        self._metrics.serving.labels(new.name, new.version).set(1)
        self._metrics.loads.labels(new.name, "loaded").inc()
        if new.version == old.version:
            log.info("%s was loaded anew, and is still version %s.", new.name, new.version)
        else:
            log.info("%s is now version %s, and was %s.", new.name, new.version, old.version)
        before, now = old.cascade.manifest, new.cascade.manifest
        if (before.meaning.task, before.classes.labels) != (now.meaning.task, now.classes.labels):
            log.warning("The new version of %s has another task or other classes, which clients may rely on.", new.name)
        self._close_if_unused(old)

    def _close_if_unused(self, model: ServedModel) -> None:
        if model is not self.current and not self._requests[model]:
            del self._requests[model]
            loop = asyncio.get_running_loop()
            closing = loop.run_in_executor(None, model.close)
            # A moment later, when the last request has let go of it.
            closing.add_done_callback(lambda _: loop.call_later(1, loop.run_in_executor, None, return_freed_memory))


def _state_of_files(bundle: Path) -> list[object]:
    """Returns a value that changes when a file of the bundle is written or replaced, or a link leads elsewhere."""
    names = [MANIFEST_FILE]
    with suppress(BundleError, OSError):
        names = sorted(own_file_names(bundle))
    state: list[object] = []
    for name in names:
        with suppress(OSError, ValueError):
            status = (bundle / name).stat()
            state.append((name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return state

"""A results file with one line for each input, in order, that a killed job can go on with."""

import json
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from deploykit.atomic import write_atomically
from deploykit.errors import DeploykitError, UsageError

_SECONDS_BETWEEN_SYNCS = 5


class Journal:
    def __init__(self, file: BinaryIO, names: Sequence[str]) -> None:
        self._file, self._names, self._synced = file, names, time.monotonic()
        self.done = self.failed = 0

    def catch_up(self, path: Path) -> None:
        """Counts the whole lines, and drops a last one that a kill cut short."""
        self._file.seek(0)
        end = 0
        for line in self._file:
            if not line.endswith(b"\n") and (b'{"input": '.startswith(line[:10]) or not line.strip(b"\0")):
                break
            try:
                self._count(json.loads(line))
            except (ValueError, LookupError, TypeError):
                raise UsageError(
                    f"Line {self.done + 1} of {path} is not the result of that input; "
                    "resume with the same inputs, or choose another --output."
                ) from None
            end += len(line)
        self._file.truncate(end)

    def append(self, line: Mapping[str, object]) -> None:
        try:
            self._count(line)
        except LookupError:
            raise DeploykitError(f"The result for {line['input']} came out of order; go on with --resume.") from None
        self._file.write(json.dumps(line).encode() + b"\n")
        self._file.flush()
        if time.monotonic() - self._synced > _SECONDS_BETWEEN_SYNCS or self.done == len(self._names):
            os.fsync(self._file.fileno())
            self._synced = time.monotonic()

    def _count(self, line: Mapping[str, object]) -> None:
        if line["input"] != self._names[self.done]:
            raise LookupError
        self.done += 1
        self.failed += "error" in line


@contextmanager
def open_journal(path: Path, names: Sequence[str], job: Mapping[str, object], resume: bool) -> Iterator[Journal]:
    """`job` is what else decides the results. It lies beside them until they are complete, and must not change."""
    record, lock = Path(f"{path}.job"), Path(f"{path}.lock")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(lock).acquire(timeout=0)
    except Timeout:
        raise UsageError(f"Another job is writing {path}; wait for it, or choose another --output.") from None
    with held:
        try:
            started = path.exists() and path.stat().st_size > 0
            if started and not resume:
                raise UsageError(f"{path} exists and is left alone; go on with --resume, or choose another --output.")
            wanted = json.dumps({"format_version": 1, **job}).encode()
            if started and record.exists() and record.read_bytes() != wanted:
                raise UsageError(f"{path} was begun with another bundle, --precision or --topk; resume with the same.")
            with path.open("a+b") as file:
                journal = Journal(file, names)
                journal.catch_up(path)
                write_atomically(record, wanted)
                yield journal
            if journal.done != len(names):
                raise DeploykitError(f"The job ended after {journal.done} of {len(names)} inputs; go on with --resume.")
            record.unlink()
        finally:
            lock.unlink(missing_ok=True)

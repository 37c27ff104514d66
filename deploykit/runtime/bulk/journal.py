"""A results file with one line for each input, in order, that a killed job can go on with."""

import base64
import io
import json
import logging
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np
from filelock import FileLock, Timeout

from deploykit.common.core.schema import Spec
from deploykit.common.host.prompt_writer import PromptWriter
from deploykit.common.host.scratch import replacing, write_atomically
from deploykit.errors import DeploykitError, UsageError, writing

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_SYNCS = 5
_LINE_START = b'{"input": '


class JobRecord(Spec):
    """The settings that decide a job's results. They are stored beside the results, as `OUTPUT.job`."""

    format_version: Literal[1, 2, 3] = 3
    """Format 2 adds `threshold` and `keyframes`, and format 3 `classes`."""
    manifest_sha256: str
    precision: str
    """It is `auto` until an engine has answered. In the records of deploykit 0.1 it stays so."""
    topk: int
    threshold: float | None = None
    keyframes: Literal[True] | None = None
    classes: str | None = None

    def joined(self, later: "JobRecord", path: Path) -> "JobRecord":
        """Returns the record of this job once `later` resumes it. Raises UsageError if their results would differ."""
        if (self.manifest_sha256, self.topk, self.threshold) != (later.manifest_sha256, later.topk, later.threshold):
            raise UsageError(f"{path} was begun with another bundle, --topk or --threshold; resume with the same.")
        if self.keyframes != later.keyframes:
            raise UsageError(f"{path} was begun {'with' if self.keyframes else 'without'} --keyframes; resume it so.")
        if self.classes != later.classes:
            begun = f"with --classes {self.classes}" if self.classes else "without --classes"
            raise UsageError(f"{path} was begun {begun}; resume it so.")
        if "auto" not in (self.precision, later.precision) and self.precision != later.precision:
            raise UsageError(
                f"{path} was begun in {self.precision}, and here {later.precision} would answer; "
                f"resume with --precision {self.precision} on a host that has it, or choose another --output."
            )
        if self.precision == "auto":
            return later
        return self


class Journal:
    """Appends results, and checks that each is for the next input. Get one from `open_journal`."""

    def __init__(self, path: Path, file: BinaryIO, names: Sequence[str], job: JobRecord) -> None:
        self._path = path
        self._file = file
        self._names = names
        self._job = job
        self._lines = PromptWriter(file)
        self._synced = time.monotonic()
        self.done = 0
        self.failed = 0

    def record_precision(self, precision: str) -> None:
        """Stores the precision that an engine answers in, because `auto` is not the same on every host.

        Call it before that engine's first result.
        """
        later = self._job.model_copy(update={"precision": precision})
        self._job = self._job.joined(later, self._path)
        write_atomically(_record_path(self._path), self._job.model_dump_json(exclude_none=True).encode())

    def catch_up(self) -> None:
        """Counts the whole lines, and drops a last one that a kill cut short."""
        self._file.seek(0)
        end = 0
        for line in self._file:
            if _is_cut_short(line) and (self.done or _record_path(self._path).exists()):  # else it may be no job's
                break
            try:
                self._count(json.loads(line))
            except (ValueError, LookupError, TypeError, RecursionError):
                raise UsageError(
                    f"Line {self.done + 1} of {self._path} is not the result of that input; "
                    "resume with the same inputs, or choose another --output."
                ) from None
            end += len(line)
        self._file.truncate(end)

    def append(self, line: Mapping[str, object]) -> None:
        try:
            self._count(line)
        except LookupError:
            raise DeploykitError(f"The result for {line['input']} came out of order; go on with --resume.") from None
        self._lines.write(json.dumps(line).encode() + b"\n")
        if time.monotonic() - self._synced > _SECONDS_BETWEEN_SYNCS or self.done == len(self._names):
            self._lines.flush()
            os.fsync(self._file.fileno())
            self._synced = time.monotonic()

    def _count(self, line: Mapping[str, object]) -> None:
        if line["input"] != self._names[self.done]:
            raise LookupError
        self.done += 1
        if "error" in line:
            self.failed += 1


def _is_cut_short(line: bytes) -> bool:
    """Tells whether a line is what a kill leaves behind: the start of a result, or only zero bytes."""
    if line.endswith(b"\n"):
        return False
    return _LINE_START.startswith(line[: len(_LINE_START)]) or not line.strip(b"\0")


@contextmanager
def open_journal(path: Path, names: Sequence[str], job: JobRecord, resume: bool) -> Iterator[Journal]:
    """Locks and opens the results file. The block must give each of the inputs in `names` its result."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _check_names_beside(path, resume)
    try:
        held = FileLock(f"{path}.lock").acquire(timeout=0)
    except Timeout:
        raise UsageError(f"Another job is writing {path}; wait for it, or choose another --output.") from None
    with held, writing(path, "go on with --resume"):
        if path.exists() and path.stat().st_size > 0:
            if not resume:
                raise UsageError(f"{path} exists and is left alone; go on with --resume, or choose another --output.")
            job = _resumed_record(path, job)
        with path.open("a+b") as file:
            journal = Journal(path, file, names, job)
            journal.catch_up()
            yield journal
        if journal.done != len(names):
            raise DeploykitError(f"The job ended after {journal.done} of {len(names)} inputs; go on with --resume.")


def _check_names_beside(path: Path, resume: bool) -> None:
    """Refuses if a user's file has the name of the job's lock or of its record, as `uv.lock` or `train.job` may."""
    lock, record = Path(f"{path}.lock"), _record_path(path)
    taken = [lock] if lock.is_symlink() or (lock.exists() and lock.stat().st_size) else []
    is_resumed = resume and path.exists() and path.stat().st_size  # then `_resumed_record` reads it
    if os.path.lexists(record) and not is_resumed:
        try:
            JobRecord.model_validate_json(record.read_bytes())
        except (ValueError, OSError):
            taken.append(record)
    if taken:
        raise UsageError(f"The job needs the name {taken[0]}, which is another file's; choose another --output.")


def _record_path(path: Path) -> Path:
    return Path(f"{path}.job")


def _resumed_record(path: Path, job: JobRecord) -> JobRecord:
    record = _record_path(path)
    if not record.exists():
        log.warning("%s is missing, so nothing shows that %s was begun with this bundle.", record, path)
        return job
    try:
        begun = JobRecord.model_validate_json(record.read_bytes())
    except ValueError:
        raise UsageError(f"{record} is damaged, or of a newer deploykit; remove it to resume unchecked.") from None
    return begun.joined(job, path)


def write_vectors(lines: Path, array: Path, key: str, rows: int, shape: tuple[int, ...]) -> None:
    """Gathers what each line of a finished job holds under `key` into a `.npy` file. A failed input's row is NaN."""
    failed = np.full(shape, np.nan)
    with writing(array, "go on with --resume"), lines.open("rb") as source, replacing(array) as target:
        header = {"descr": "<f4", "fortran_order": False, "shape": (rows, *shape)}
        np.lib.format.write_array_header_1_0(target, header)
        for line in map(json.loads, source):
            row = np.load(io.BytesIO(base64.b64decode(line["npy"]))) if "npy" in line else line.get(key, failed)
            if np.shape(row) != shape:
                raise UsageError(f"{line['input']} has a map for each frame, and a row holds one; they are in {lines}.")
            target.write(np.array(row, "<f4").tobytes())

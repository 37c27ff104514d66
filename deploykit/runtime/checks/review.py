"""Runs the gate on a user's data in each precision that may answer, and asks for the labels that it lacks."""

import logging
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from deploykit.common.bundle.measurements import WORST_FIRST, Accuracy
from deploykit.common.bundle.reader import Bundle
from deploykit.common.datasets.dataset import Dataset
from deploykit.common.datasets.overlap import unrecorded
from deploykit.common.host.machine import Device
from deploykit.common.host.textfiles import csv_cell
from deploykit.errors import UsageError, join_first, quoted
from deploykit.runtime.checks.answers_file import AnswersFile, Spelling, key_of
from deploykit.runtime.checks.evidence import Evidence, Truth, Truths
from deploykit.runtime.checks.gate import measure, measure_again
from deploykit.runtime.checks.pairings import open_reference, open_rivals, open_tested
from deploykit.runtime.inference.cascade import Cascade
from deploykit.runtime.media.cpu import CpuFrontEnd

log = logging.getLogger(__name__)

T = TypeVar("T")


def check_reviewable(bundle: Bundle, answers: Path, must_exist: bool) -> None:
    """Refuses what a review could only refuse after the slow work."""
    task = bundle.manifest.make_task()
    if not task.tallies:
        raise UsageError(
            f"A review is for classification, binary and multi-label models, and this one's task is {task.name}; "
            "give `deploykit verify` labelled data instead."
        )
    if must_exist or (answers.exists() and answers.stat().st_size):
        AnswersFile.read(answers)


def options_of(bundle: Path, answers: Path | None = None, keep: float | None = None) -> str:
    """Spells the options that `review` and `verify` share, for a command that can be run as it stands."""
    options = ["--answers", str(answers or "answers.csv")]
    if bundle != Path("bundle"):
        options += ["-b", str(bundle)]
    if keep is not None:
        options += ["--keep", str(keep)]
    return shlex.join(options)


def _shuffled(pair: tuple[T, T], digest: bytes) -> tuple[T, T]:
    """Swaps the engine's answer and the float model's, or swaps them back, if the input's hash says so."""
    return pair if digest[-1] % 2 else (pair[1], pair[0])


def gather_evidence(bundle: Bundle, data: Dataset, device: Device, baseline: Cascade | None) -> list[Evidence]:
    """Runs the data through the float model, and through the engine of each precision that may answer."""
    tested = open_tested(bundle, device)
    first = measure(tested, open_reference(bundle, tested), data, baseline)
    runs = [first, *(measure_again(rival, first) for rival in open_rivals(bundle, tested))]
    digests = unrecorded(data, bundle.manifest.fitted_on)
    return [Evidence(bundle.manifest, [(each, digests)]) for each in runs]


def worst_verdict(engines: Sequence[Evidence], answers: Truths) -> tuple[Accuracy, Evidence]:
    """Gives the worst of the engines' verdicts, and what it rests on."""
    judged = [(engine.accuracy(answers), engine) for engine in engines]
    return min(judged, key=lambda each: (WORST_FIRST.index(each[0].verdict), not each[0].gates))


class Review:
    """The questions that would decide the gate, and the labels so far. Making one gathers the evidence."""

    def __init__(self, bundle: Bundle, data: Dataset, device: Device, baseline: Cascade | None = None) -> None:
        self._engines = gather_evidence(bundle, data, device, baseline)
        self._digests = self._engines[0].digests
        self._answers: dict[bytes, Truth] = {}
        self.data, self.task = data, bundle.manifest.make_task()
        self.frontend = CpuFrontEnd(bundle.manifest.input, bundle.manifest.preprocessing, bundle.manifest.sampling)
        self.labels: dict[int, str] = {}
        """What the answers file says of an input, by its position."""

        names = {position: csv_cell(data.name_of(position)) for position in self._digests}
        if len(set(names.values())) < len(names):  # a list may name files in several folders that lie outside its own
            names = {position: csv_cell(str(data[position])) for position in names}
        self._positions = {key_of(name): position for position, name in names.items()}
        self._spelling = Spelling(self.task)
        self.questions: dict[int, list[str]] = {}
        """The `input`, `first` and `second` of each input that differs, by position, in the order to label them."""
        for digest, position in sorted({self._digests[each]: each for each in self._positions.values()}.items()):
            for engine in self._engines:
                if engine.pool and digest in engine.pool.differing:
                    pair = _shuffled(engine.pairs[digest], digest)
                    self.questions.setdefault(position, [names[position], *map(self._spelling.write, pair)])

    def judge(self) -> tuple[Accuracy, Evidence]:
        return worst_verdict(self._engines, self._answers)

    def waiting(self) -> list[int]:
        """Lists the inputs whose labels can still change the verdict. It is empty once that is decided."""
        wanted: set[bytes] = set()
        for engine in self._engines:
            accuracy = engine.accuracy(self._answers)
            if accuracy.verdict == "fail" and accuracy.gate.kind != "expected":  # labels can overturn that estimate
                return []
            if accuracy.verdict != "pass" and engine.pool:
                wanted |= engine.pool.differing.keys() - self._answers.keys()
        return [position for position in self.questions if self._digests[position] in wanted]

    def load(self, file: AnswersFile) -> Sequence[str]:
        """Takes the file's labels in place of any earlier ones. Returns the names of those that it cannot use."""
        answers: dict[bytes, Truth] = {}
        labels, foreign = {}, []
        for number, (name, first, second, label) in file.entries():
            if not label:
                continue
            where, position = f"{file.path}, row {number}", self._positions.get(key_of(name), -1)
            truth = self._spelling.truth(first, second, label, where)
            if not self._is_same_input(position, first, second, where):
                foreign.append(name)
            elif answers.setdefault(self._digests[position], truth) != truth:
                raise UsageError(f"{where}: {quoted(name)} has another label further up; keep one of the two.")
            else:
                labels[position] = label
        if len(foreign) > len(labels) / 3:  # with two classes, half of the rows of other data fit by chance
            raise UsageError(
                f"Many labels of {file.path} are for other data or another model ({join_first(foreign, 3)}); "
                "give the data that it was made for, or name a new file."
            )
        self._answers, self.labels = answers, labels
        return foreign

    def _is_same_input(self, position: int, first: str, second: str, where: str) -> bool:
        """Other data may use the same names, so a row counts only if float's answer stands where it would."""
        digest, pairs = self._digests.get(position), self._engines[0].pairs
        if digest not in pairs:
            return False
        _, of_float = _shuffled((first, second), digest)
        return self._spelling.read(of_float, where) == pairs[digest].theirs

    def open(self, path: Path, add_questions: bool) -> None:
        """Reads the labels that are there. The questions that the file lacks can be added to it."""
        if add_questions:
            with AnswersFile.changing(path) as file:
                self.load(file)
                labelled = {key_of(entry[0]) for _, entry in file.entries() if entry[-1]}
                file.put([*each, ""] for each in self.questions.values() if key_of(each[0]) not in labelled)
        if foreign := self.load(AnswersFile.read(path)):
            log.warning("These labels are for other data or another model, and not used: %s.", join_first(foreign))

    def asked(self, name: str) -> int:
        """Returns the position of the question with this `input`."""
        position = self._positions.get(key_of(name), -1)
        if position not in self.questions:
            raise UsageError(f"This review does not ask about {quoted(name)}; load the page again.")
        return position

    def answer(self, path: Path, name: str, label: str) -> None:
        """Saves one label. Raises UsageError, and leaves the file as it is, if the label cannot be read."""
        with AnswersFile.changing(path) as file:
            file.put([[*self.questions[self.asked(name)], csv_cell(label)]])
            self.load(file)

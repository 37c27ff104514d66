"""Whether an engine computes what the stage before it did, judged on the probes."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self, get_args

import numpy as np

from deploykit.common.bundle.graphs import FULL, GraphFile, GraphKind
from deploykit.common.bundle.measurements import Check, StageKind, Verdict
from deploykit.common.bundle.probes import Probes
from deploykit.common.core.inputs import Pixels
from deploykit.common.core.outputs import Outputs, concatenated, relative_error, rows_of
from deploykit.common.host.machine import Device
from deploykit.common.tasks.base import Task
from deploykit.common.tasks.condensed import condensed_answers
from deploykit.common.tasks.evaluation import agreement
from deploykit.errors import first_line
from deploykit.runtime.engines.base import Runtime
from deploykit.runtime.engines.fastest import filled
from deploykit.spelling import flag

FLOAT32_LIMIT = {"cpu": 2e-3, "cuda": 2e-2}  # GPUs may compute float32 convolutions with a 10-bit mantissa
HALF_LIMIT = {"float16": 5e-2, "bfloat16": 0.3}  # with 8 bits of precision, bfloat16 is as noisy as int8
LARGEST_INT8_LIMIT = 0.7  # an engine that ignores its input has an error of about 1
_IN_BATCHES = "an input's answer changes with its batch; look for a fixed batch size, or a step across the batch"


class Stage(NamedTuple):
    """A row of the stage table, before its verdict."""

    kind: StageKind
    name: str

    @classmethod
    def of_engine(cls, graph: GraphFile, engine: str, on_files: bool = False) -> Self:
        """Names an engine's stage. On a user's files, ONNX Runtime stands in for the eager model and the simulation."""
        is_int8 = graph.precision == "int8"
        tested = f"{graph.name} graph ({graph.kind.label}) on {engine}"
        if on_files:
            name = f"{graph.kind.grid or 'float'} graph on onnxruntime -> {tested}, on your files"
        elif is_int8:
            name = f"simulation -> {tested}"
        else:
            name = f"eager model -> {tested}"
        return cls("int8 engine" if is_int8 else "float engine", name).of_variant(graph.variant)

    def of_variant(self, variant: str) -> Self:
        if variant == FULL:
            return self
        return self._replace(name=f"{variant}: {self.name}")

    def judged(self, verdict: Verdict, note: str = "", **measured: float | None) -> Check:
        return Check(kind=self.kind, stage=self.name, verdict=verdict, note=note, **measured)

    def compared(self, error: float, limit: float | None, agreed: float | None, cause: str) -> Check:
        """Fails an error that is above the limit, with `cause` as the note, and passes any other."""
        if limit is not None and error > limit:
            return self.judged("fail", cause, error=error, limit=limit, top1_agreement=agreed)
        return self.judged("pass", error=error, limit=limit, top1_agreement=agreed)


def replay(task: Task, sets: Sequence[Probes], engine: Runtime, stage: Stage) -> Check:
    """Runs each set as a batch of 1 and a batch of the rest, where 2 was traced. The worst set gives the verdict."""
    kind = engine.graph.kind
    try:
        actual = [concatenated([engine.run(each.pixels[:1]), _run_padded(engine, each.pixels[1:])]) for each in sets]
    except Exception as error:  # each library has its own exception types
        return stage.judged("fail", f"the graph does not run ({first_line(error)})")
    expected = [probes.expected_of(kind) for probes in sets]
    errors = list(map(relative_error, actual, expected))
    limits = [_limit(probes, kind, engine.device) for probes in sets]
    worst = max(range(len(sets)), key=lambda at: errors[at] / limits[at])
    cause = _likely_cause(kind.precision)
    if not np.isfinite(errors[worst]):
        return stage.judged("fail", f"its output is not finite, or of another shape; {cause}")

    if engine.graph.condensed and not all(_condenses_rightly(task, engine, each.pixels) for each in sets):
        return stage.judged("fail", "its condensed outputs give other results than its whole ones")

    error_alone = relative_error(rows_of(actual[worst], 0, 1), rows_of(expected[worst], 0, 1))
    if error_alone <= limits[worst] and kind.precision == "float32":
        cause = _IN_BATCHES
    agreed = agreement(task, concatenated(actual), concatenated(expected))
    return stage.compared(errors[worst], limits[worst], agreed, cause)


def _run_padded(engine: Runtime, pixels: Pixels) -> Outputs:
    """Runs a few probes, repeated to fill a batch, since a whole batch may take other kernels."""
    if not 1 < len(pixels) < engine.batch_size:
        return engine.run(pixels)
    return rows_of(engine.run(filled(pixels, engine.batch_size)), 0, len(pixels))


def _condenses_rightly(task: Task, engine: Runtime, pixels: Pixels) -> bool:
    whole = task.answers(engine.run(pixels))
    pairs = zip(condensed_answers(task, engine.run(pixels, condensed=True)), whole, strict=True)
    decided = [task.decide([task.merge([answer]) for answer in pair]) for pair in pairs if pair[0] is not None]
    return all(task.agree(*pair) for pair in decided)


def _limit(probes: Probes, kind: GraphKind, device: Device) -> float:
    if kind.precision == "float32":
        return FLOAT32_LIMIT[device.kind]
    if kind.precision != "int8":
        return HALF_LIMIT[kind.precision]
    # One rounding that falls the other way spreads, until the two differ like two draws of the same noise.
    # Few values measure that noise poorly, so both grids' noise counts and the margin widens.
    noise = max(relative_error(simulated, probes.eager) for simulated in probes.simulated.values())
    values = min(output.size for output in probes.eager.values())
    floor = HALF_LIMIT["bfloat16" if kind.in_bfloat16 else "float16"]
    return float(np.clip((2 + 2 / np.sqrt(values)) * noise, floor, LARGEST_INT8_LIMIT))


def in_order(checks: Iterable[Check]) -> list[Check]:
    """Sorts the rows as an input passes through the stages, so that the earliest fault is the first."""
    return sorted(checks, key=lambda check: get_args(StageKind).index(check.kind))


def failure(check: Check) -> str:
    """Words the message for a stage that failed."""
    measured = "" if check.error is None else f"the error is {check.error:.3g} and the limit {check.limit:.3g}; "
    return f"Parity failed at '{check.stage}': {measured}{check.note}."


def _likely_cause(precision: str) -> str:
    if precision == "float16":
        return f"its values may overflow float16, so use {flag('quant', 'none')}"
    if precision == "bfloat16":
        return f"it has too few digits for this model, so use another {flag('precision')}"
    if precision == "int8":
        return f"the engine does not compute what was simulated, so use another runtime or {flag('quant', 'none')}"
    return "the graph does not compute what the model does; look for randomness, or a branch that tracing fixed"

"""How often the accuracy gate lets a bad engine ship, and how often it refuses a good one.

python benchmarks/gate.py

Real networks are quantized with more and more damage. Each engine's true loss is measured on all the labelled images
that calibration did not see. The gate then judges seeded samples of those outputs, as it would a small dataset.
"""

import numpy as np
from common import WORK, data_folder, listed, sample

import deploykit
from deploykit.common.bundle.measurements import GateLimits, worst_of
from deploykit.common.bundle.reader import Bundle
from deploykit.common.core.limits import Limits
from deploykit.common.datasets.dataset import Dataset
from deploykit.common.tasks.evaluation import expected_loss
from deploykit.runtime.checks.evaluation import decide_all
from deploykit.runtime.checks.gate import against_float
from deploykit.runtime.inference.cascade import Cascade

TRIALS = 200
SIZES = (48, 400)
# The bits of the weights and of the activations.
ENGINES = {
    "cifar10-resnet20": ((8, 8), (6, 6), (5, 5), (4, 4), (4, 3), (3, 4), (3, 3)),
    "resnet18.a1_in1k": ((8, 8), (6, 6), (5, 5), (4, 5)),
    "mobilenetv3_small_100.lamb_in1k": ((8, 8), (7, 7), (6, 7)),
}


def outputs(model: str, bits: tuple[int, int]) -> tuple[list, list, list[int], object]:
    """Returns the engine's decisions, the float model's, the labels and the task."""
    if model.startswith("cifar"):
        folder = data_folder() / "cifar10"
        source = {"recipe": model, "checkpoint": folder / "resnet20-12fca82f.th", "allow_pickle": True}
        data, test = np.load(folder / "train10k.npz")["images"][::50], np.load(folder / "test.npz")
        inputs, labels = list(test["images"]), test["labels"].tolist()
    else:
        files, labels = listed("list.txt")
        source, data = {"model": model}, files[::10]
        inputs, labels = ([each for row, each in enumerate(rows) if row % 10] for rows in (files, labels))
    bundle = WORK / f"gate-{model}-{bits[0]}{bits[1]}"
    if not bundle.exists():
        settings = {"weight_bits": bits[0], "activation_bits": bits[1], "keep": 0}
        deploykit.export(**source, quant="ptq", data=data, **settings, out=bundle)
    decisions = []
    for precision in ("int8", "float32"):
        cascade = Cascade.open(Bundle.open(bundle), "auto", "cpu", "cpu", precision, Limits())
        decisions.append(decide_all(cascade, Dataset(sample(""), inputs, range(len(inputs)), None)).decisions)
    return *decisions, labels, cascade.task


def refused(task, ours: list, theirs: list, labels: list[int] | None, size: int) -> float:
    """The fraction of the trials in which the gate fails."""
    random, failures = np.random.default_rng(0), 0
    for _ in range(TRIALS):
        rows = random.integers(len(ours), size=size).tolist()
        own, other, truth = (each and [each[row] for row in rows] for each in (ours, theirs, labels))
        comparisons = truth and task.compare_on_labels(own, other, truth, task)
        estimates = against_float(task, own, other, comparisons or [], GateLimits())
        failures += worst_of(estimates).verdict == "fail"
    return failures / TRIALS


def main() -> None:
    print(
        "| Network, bits | Lost | Estimated |", *(f"{size} {kind} |" for size in SIZES for kind in ("labelled", "not"))
    )
    for model, widths in ENGINES.items():
        for bits in widths:
            ours, theirs, labels, task = outputs(model, bits)
            lost = 1 - task.metrics(ours, labels)["top1"] / task.metrics(theirs, labels)["top1"]
            rates = [refused(task, ours, theirs, truth, size) for size in SIZES for truth in (labels, None)]
            cells = [
                f"{lost:.1%}",
                f"{expected_loss(task, ours, theirs).value:.1%}",
                *(f"{rate:.1%}" for rate in rates),
            ]
            print(f"| {model}, {bits[0]} and {bits[1]} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()

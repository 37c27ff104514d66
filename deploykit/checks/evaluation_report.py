"""What `deploykit eval` reports, as the plain data that `--json` prints."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from deploykit.tasks.base import Decisions, Label, Task
from deploykit.tasks.evaluation import evaluate, evaluate_each_class
from deploykit.tasks.thresholds import ThresholdTask


def evaluation_report(
    task: Task, decisions: Decisions, labels: Sequence[Label], names: Sequence[str], by_class: bool, confusions: int
) -> dict[str, Any]:
    """`names` are those of the classes, and `confusions` is how many of the commonest to list."""
    report = evaluate(task, decisions, labels).to_dict() | {"task": task.name}
    if isinstance(task, ThresholdTask):
        report["threshold"] = task.threshold
        report["thresholds"] = [point._asdict() for point in task.threshold_table(decisions, labels)]
    if by_class:
        each_class = evaluate_each_class(task, decisions, labels).items()
        report["classes"] = [{"index": index, "label": names[index], **own.to_dict()} for index, own in each_class]
    if confusions:
        pairs = zip(labels, map(task.class_of, decisions), strict=True)
        counts = Counter((true, predicted) for true, predicted in pairs if predicted not in (None, true))
        report["confusions"] = [
            {
                "index": true,
                "label": names[true],
                "predicted_index": predicted,
                "predicted_label": names[predicted],
                "count": count,
            }
            for (true, predicted), count in counts.most_common(confusions)
            if predicted is not None
        ]
    return report

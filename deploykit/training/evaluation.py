"""Scores a network on held-out inputs. Each input counts exactly once, however many processes share the work."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from deploykit.core.outputs import Score
from deploykit.datasets.dataset import Dataset
from deploykit.errors import DeploykitError
from deploykit.objectives.classification import distillation, supervision
from deploykit.preparing.reader import Reader
from deploykit.training.world import World


@dataclass(frozen=True)
class Scores:
    count: int
    loss: float
    """The distance from the teacher if there is one, and otherwise the cross-entropy."""
    top1: float | None
    """An unreadable file counts as wrong."""

    def __str__(self) -> str:
        return f"{'' if self.top1 is None else f'top-1 {self.top1:.2%}, '}loss {self.loss:.3g} on {self.count} inputs"


@torch.no_grad()
def evaluate(
    student: nn.Module,
    teacher: nn.Module | None,
    data: Dataset,
    reader: Reader,
    score: Score,
    world: World,
    rows: int,
    temperature: float = 1,
) -> Scores:
    """Shards are not padded to equal length, so nothing is counted twice. A video's frames are averaged."""
    own = data.subset(range(world.rank, len(data), world.size))
    labels = own.labels
    loss = right = read = 0.0
    student.eval()
    for start in range(0, len(own), rows):
        clips = {at: frames for at in range(start, min(start + rows, len(own))) if (frames := reader.read(own[at]))}
        if not clips:
            continue
        pixels = np.stack([frame for frames in clips.values() for frame in frames])
        images = torch.from_numpy(reader.frontend.preprocessing.normalise(pixels)).to(world.device)
        logits, lengths = student(images), [len(frames) for frames in clips.values()]
        wanted = torch.tensor([labels[at] if labels else 0 for at in clips], device=world.device)
        if teacher:
            losses = distillation(logits, teacher(images), score, temperature)
        else:
            losses = supervision(logits, wanted.repeat_interleave(wanted.new_tensor(lengths)), score)
        loss += sum(float(part.mean()) for part in losses.split(lengths))
        answers = torch.stack([part.softmax(1).mean(0) for part in logits.split(lengths)]).argmax(1)
        right += int((answers == wanted).sum())
        read += len(clips)
    count, read, loss, right = world.sum([len(own), read, loss, right])
    if not read:
        raise DeploykitError(f"None of the {len(data)} held-out inputs of {data.path} can be read.")
    return Scores(int(count), loss / read, None if data.all_labels is None else right / count)

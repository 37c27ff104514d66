"""Shows a run on screen and in TensorBoard."""

import logging
import math
import time
from datetime import timedelta
from pathlib import Path

from torch import nn

from deploykit.common.tasks.base import title_of
from deploykit.compiler.planning.training_checkpoints import Curves
from deploykit.compiler.quant.pact import Quantizer
from deploykit.compiler.training.evaluation import HeldOutScores

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10
_POINTS = 200


class Monitor:
    """Logs a run's progress, appends to its `curves` and, given a `folder`, writes TensorBoard's events there."""

    def __init__(
        self, student: nn.Module, folder: Path | None, first_step: int, total_steps: int, curves: Curves
    ) -> None:
        self._curves = curves
        self._quantizers = [module for module in student.modules() if isinstance(module, Quantizer)]
        self._first = self._reported = first_step
        self.total = total_steps
        self._start = self._last = time.monotonic()
        self._losses: list[float] = []  # of each step since the first
        self._images = 0
        self._board = None
        if folder:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(folder), purge_step=first_step + 1)  # hides what a resume repeats

    def stepped(self, step: int, loss: float, rate: float, images: int) -> None:
        """Records a training step. It logs a line on the first step, the last, and every few seconds between."""
        self._losses.append(loss)
        self._images += images
        span = math.ceil(self.total / _POINTS)  # each point of the curve averages so many steps
        if step % span == 0:
            self._curves.setdefault("training loss", []).append((step, self._mean_loss(span)))
        now = time.monotonic()
        if now - self._last >= _SECONDS_BETWEEN_LINES or step in (self._first + 1, self.total):
            self._report(step, rate, now)

    def _mean_loss(self, steps: int) -> float:
        recent = self._losses[-steps:]
        return sum(recent) / len(recent)

    def _report(self, step: int, rate: float, now: float) -> None:
        """Logs the averages since the last line, and writes them for TensorBoard."""
        loss = self._mean_loss(step - self._reported)
        speed = self._images / (now - self._last)
        left = round((now - self._start) / (step - self._first) * (self.total - step))
        self._reported = step
        self._images = 0
        self._last = now
        thresholds = {f"thresholds/{quantizer.name}": quantizer.high.item() for quantizer in self._quantizers}
        span = f"  thresholds {min(thresholds.values()):.3g} to {max(thresholds.values()):.3g}" if thresholds else ""
        progress = f"step {step}/{self.total}  loss {loss:.4g}  lr {rate:.2g}  {speed:.0f} images/s"
        log.info("  %s%s  ETA %s", progress, span, timedelta(seconds=left))
        scalars = {"loss": loss, "lr": rate, "images_per_second": speed, "eta_seconds": left}
        self._write(step, {f"train/{name}": value for name, value in scalars.items()} | thresholds)

    def evaluated(self, step: int, scores: HeldOutScores, is_best: bool) -> None:
        log.info("  step %d, held out: %s%s", step, scores, " (best)" if is_best and step else "")
        self._curves.setdefault("held-out loss", []).append((step, scores.loss))
        self._write(step, {"val/loss": scores.loss})
        if scores.metric is not None:
            self._curves.setdefault(f"held-out {title_of(scores.metric_name)}", []).append((step, scores.metric))
            self._write(step, {f"val/{scores.metric_name}": scores.metric})

    def close(self) -> None:
        if self._board:
            self._board.close()

    def _write(self, step: int, scalars: dict[str, float]) -> None:
        if self._board:
            for name, value in scalars.items():
                self._board.add_scalar(name, value, step)

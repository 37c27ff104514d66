"""The one training loop: float or PACT, labels or a teacher, one process or many."""

import copy
import math
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from deploykit.config.training import TrainingSettings
from deploykit.core.outputs import Score
from deploykit.errors import DeploykitError
from deploykit.objectives.classification import distillation, supervision
from deploykit.preparing.seeding import seeded
from deploykit.quant.layer import Norm
from deploykit.quant.pact import Quantizer
from deploykit.training.evaluation import Scores
from deploykit.training.features import Features
from deploykit.training.loaders import Loader, TrainingBatch
from deploykit.training.monitor import Curves, Monitor
from deploykit.training.optimizers import learning_rate_share, make_optimizers
from deploykit.training.world import World

_REFRESH_STEPS = 30  # at a momentum of 0.1, this leaves 4% of the old statistics
_REFRESH_EPOCH = 2**31


class InterruptedTrainingError(DeploykitError):
    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number


@dataclass(frozen=True)
class TrainingSetup:
    """Both networks take normalised NCHW batches. `settings` has no default left open."""

    student: nn.Module
    teacher: nn.Module | None
    loader: Loader
    evaluate: Callable[[], Scores]
    settings: TrainingSettings
    score: Score
    world: World
    by_top1: bool
    """Whether the best state is the one of highest top-1, and not of least loss."""
    features: Features | None = None
    curves: Curves = field(default_factory=dict)
    """Filled as the run goes on."""
    save: Callable[[str, dict[str, Any] | None], None] | None = None
    """Stores the student as `best` or `last`, the latter with the loop's progress."""


class Trainer:
    def __init__(self, job: TrainingSetup, progress: dict[str, Any] | None = None) -> None:
        """`progress` is what was saved with `last`, whose weights the student must already have."""
        self.job = job
        settings = job.settings
        self.total = settings.steps or (settings.epochs or 1) * job.loader.sampler.steps_per_epoch
        self.optimizers = make_optimizers(job.student, settings)
        self.scaler = torch.amp.GradScaler(job.world.device.type, enabled=settings.amp == "float16")
        self.step, self.best_step = 0, 0
        self.best_rank: list[float] | None = None
        self.best_state: dict[str, Tensor] | None = None
        """The best student of this process's part of the run."""
        if progress:
            self.step, self.best_step, self.best_rank = progress["step"], progress["best_step"], progress["best_rank"]
            self.scaler.load_state_dict(progress["scaler"])
            for optimizer, state in zip(self.optimizers, progress["optimizers"], strict=True):
                optimizer.load_state_dict(state)

    def run(self) -> None:
        job = self.job
        self._parallel = job.world.parallel(job.student)
        self._monitor = Monitor(
            job.student, job.settings.out if job.world.leads else None, self.step, self.total, job.curves
        )
        per_epoch = job.loader.sampler.steps_per_epoch
        with closing(self._monitor), _catching_signals(job.save is not None) as caught, torch.enable_grad():
            if self.best_rank is None:
                self._checkpoint()  # the start competes too
            while self.step < self.total:
                with closing(job.loader.epoch(*divmod(self.step, per_epoch))) as batches:
                    for batch in islice(batches, self.total - self.step):
                        stop = self._step(batch, caught)
                        if self.step == self.total or self.step % (per_epoch * job.settings.eval_every) == 0:
                            self._checkpoint()
                        if stop and self.step < self.total:
                            self._save("last")
                            message = f"Stopped after step {self.step} of {self.total}, and saved; go on with --resume."
                            raise InterruptedTrainingError(message, stop)

    def _step(self, batch: TrainingBatch, caught: list[int]) -> int:
        """Returns the number of a signal that any process has caught, or 0."""
        job = self.job
        share = learning_rate_share(self.step, self.total, job.settings)
        for group in (group for optimizer in self.optimizers for group in optimizer.param_groups):
            group["lr"] = group["peak_lr"] * share
        self._train_mode()
        with seeded(job.loader.sampler.seed, job.world.rank, self.step, device=job.world.device):
            loss = self._loss(batch)
        # All processes learn of a bad loss or a signal together, so that none waits for one that has left.
        total, images, stops, signals = job.world.sum([loss.item(), len(batch.images), bool(caught), sum(caught[:1])])
        if not math.isfinite(total):
            kept = f" The last good checkpoint is in {job.settings.out}." if job.save else ""
            raise DeploykitError(f"The loss is {total} at step {self.step + 1}; lower train.lr.{kept}")
        self.scaler.scale(loss).backward()
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()
        for module in job.student.modules():
            if isinstance(module, Quantizer):
                module.keep_valid()
        self.step += 1
        self._monitor.stepped(self.step, total / job.world.size, self.optimizers[0].param_groups[0]["lr"], int(images))
        return round(signals / stops) if stops else 0

    def _loss(self, batch: TrainingBatch) -> Tensor:
        job, settings = self.job, self.job.settings
        images, labels = batch
        blend = float(torch.distributions.Beta(settings.mixup, settings.mixup).sample()) if settings.mixup else 1
        if blend < 1:
            images = torch.lerp(images.roll(1, 0), images, blend)
        precision = torch.float16 if settings.amp == "float16" else torch.bfloat16
        recording = job.features.recording() if job.features else nullcontext()
        with torch.autocast(job.world.device.type, precision, enabled=settings.amp != "none"), recording:
            logits = self._parallel(images).float()
            with torch.no_grad():
                wanted = job.teacher(images).float() if job.teacher else None
        taught = settings.distill or 0
        loss: Tensor = settings.feature_weight * job.features.loss() if job.features else logits.new_zeros(())
        if wanted is not None:
            loss = loss + taught * distillation(logits, wanted, job.score, settings.temperature).mean()
        for own, weight in ((labels, blend), (labels.roll(1), 1 - blend)):
            if taught < 1 and weight:
                loss = (
                    loss + (1 - taught) * weight * supervision(logits, own, job.score, settings.label_smoothing).mean()
                )
        return loss

    def _train_mode(self) -> None:
        self.job.student.train()
        for module in self.job.student.modules():
            if isinstance(module, Norm):
                module.live = bool(self.job.settings.live_norm)
            elif isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.train(bool(self.job.settings.live_norm))

    def _checkpoint(self) -> None:
        job = self.job
        if self.step and job.settings.live_norm and any(isinstance(module, Norm) for module in job.student.modules()):
            self._refresh_norms()
        job.world.share_buffers(job.student)
        scores = job.evaluate()
        if not math.isfinite(scores.loss):
            raise DeploykitError(f"The held-out loss is {scores.loss} after step {self.step}; lower train.lr.")
        rank = [(scores.top1 or 0) if job.by_top1 else 0, -scores.loss]
        if is_best := self.best_rank is None or rank > self.best_rank:
            self.best_rank, self.best_step = rank, self.step
            self.best_state = copy.deepcopy(job.student.state_dict())
        self._monitor.evaluated(self.step, scores, is_best)
        if is_best:
            self._save("best")
        self._save("last")

    @torch.no_grad()
    def _refresh_norms(self) -> None:
        """Quantized weights flip between levels at every step, so running statistics lag behind them."""
        self._train_mode()
        with closing(self.job.loader.epoch(_REFRESH_EPOCH)) as batches:
            for images, _ in islice(batches, _REFRESH_STEPS):
                self.job.student(images.float())

    def _save(self, name: str) -> None:
        if self.job.save and self.job.world.leads:
            progress = {
                "step": self.step,
                "best_step": self.best_step,
                "best_rank": self.best_rank,
                "scaler": self.scaler.state_dict(),
                "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            }
            self.job.save(name, progress if name == "last" else None)


@contextmanager
def _catching_signals(wanted: bool) -> Iterator[list[int]]:
    """Holds SIGINT and SIGTERM back until the step is done."""
    caught: list[int] = []
    numbers = (
        (signal.SIGINT, signal.SIGTERM) if wanted and threading.current_thread() is threading.main_thread() else ()
    )
    before = {number: signal.signal(number, lambda number, _: caught.append(number)) for number in numbers}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)

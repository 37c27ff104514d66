"""The one training loop: float or PACT, labels or a teacher, one process or many."""

import copy
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from deploykit.common.config.training import TrainingSettings
from deploykit.compiler.objectives.base import Objective, Tensors
from deploykit.compiler.planning.training_checkpoints import (
    Curves,
    RunHeader,
    TrainingCheckpoint,
    write_training_checkpoint,
)
from deploykit.compiler.quant.layer import Norm
from deploykit.compiler.quant.pact import Quantizer
from deploykit.compiler.training.devices import World
from deploykit.compiler.training.evaluation import HeldOutScores
from deploykit.compiler.training.features import FeatureDistillation
from deploykit.compiler.training.loaders import STOP_SIGNALS, Loader, TrainingBatch
from deploykit.compiler.training.monitor import Monitor
from deploykit.compiler.training.optimizers import learning_rate_share, make_optimizers
from deploykit.compiler.training.seeding import seeded
from deploykit.errors import DeploykitError
from deploykit.spelling import flag

_REFRESH_STEPS = 30  # at a momentum of 0.1, this leaves 4% of the old statistics
_REFRESH_EPOCH = 2**31


class InterruptedTrainingError(DeploykitError):
    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number


@dataclass
class Trainer:
    """Trains a student, and keeps its best state.

    Both networks take normalised NCHW batches and return named outputs. `settings` has no default left open.
    """

    student: nn.Module
    weights: nn.Module
    """The part of the student that a checkpoint holds."""
    teacher: nn.Module | None
    loader: Loader
    evaluate: Callable[[], HeldOutScores] | None
    """Without it, the student is left in its last state."""
    settings: TrainingSettings
    objective: Objective
    world: World
    features: FeatureDistillation | None = None
    class_weights: Tensor | None = None
    by_metric: bool = True
    """Whether the best state is the one with the highest main metric, and not the one with the least loss."""
    curves: Curves = field(default_factory=dict)
    """The losses and the metric by step, which are filled in as the run goes on."""
    header: RunHeader | None = None
    """If there is one, `best.pt` and `last.pt` are written to `settings.out`, the latter with the loop's progress."""
    deadline: float = math.inf
    """A time of `time.monotonic`. The run and its schedule are shortened to end by then."""
    step: int = 0
    best_step: int = 0
    best_rank: list[float] | None = None
    best_state: dict[str, Tensor] | None = None
    """The best student of this process's part of the run."""

    def run(self, progress: dict[str, Any] | None = None, trial_share: float | None = None) -> None:
        """Trains up to the last step, and evaluates and saves on the way.

        A run resumes from the `progress` of `last.pt`, whose weights the student must have. After the `trial_share` of
        its steps, a run ends unless it has beaten its start.

        Raises:
            InterruptedTrainingError: SIGINT or SIGTERM came, and the run was saved.
            DeploykitError: The training loss or the held-out loss is not finite.
        """
        settings = self.settings
        self.total = settings.steps or (settings.epochs or 1) * self.loader.sampler.steps_per_epoch
        self._planned = self.total
        self._trial_step = None if trial_share is None else math.ceil(trial_share * self.total)
        self.optimizers = make_optimizers(self.student, settings)
        self.scaler = torch.amp.GradScaler(self.world.device.type, enabled=settings.amp == "float16")
        if progress:
            self.step, self.best_step, self.best_rank = progress["step"], progress["best_step"], progress["best_rank"]
            self.scaler.load_state_dict(progress["scaler"])
            for optimizer, state in zip(self.optimizers, progress["optimizers"], strict=True):
                # deploykit 0.2 had thresholds in more places. The moments of Adam for the rest are soon learned again.
                if len(state["param_groups"]) == len(optimizer.param_groups):
                    optimizer.load_state_dict(state)
        self._parallel = self.world.parallel(self.student)
        log_folder = settings.out if self.world.is_main else None
        self._monitor = Monitor(self.student, log_folder, self.step, self.total, self.curves)
        with closing(self._monitor), _catching_signals(self.header is not None) as caught, torch.enable_grad():
            if self.best_rank is None:
                self._checkpoint()  # the start competes too
            while self.step < self.total and not self.gave_up:
                self._finish_epoch(caught)

    @property
    def gave_up(self) -> bool:
        return self.step == self._trial_step and not self.best_step

    def _finish_epoch(self, caught: list[int]) -> None:
        """Trains from the current step to the end of its epoch, or of the run if that comes first."""
        per_epoch = self.loader.sampler.steps_per_epoch
        epoch, start = divmod(self.step, per_epoch)
        with closing(self.loader.epoch(epoch, start)) as batches:
            for batch in batches:
                signal_number = self._step(batch, caught)
                self._keep_to_deadline()
                is_due = self.step % (per_epoch * self.settings.eval_every) == 0
                if is_due or self.step in (self._trial_step, self.total):
                    self._checkpoint()
                if signal_number and self.step < self.total:
                    self._save("last")
                    message = (
                        f"Stopped after step {self.step} of {self.total}, and saved; go on with {flag('resume', True)}."
                    )
                    raise InterruptedTrainingError(message, signal_number)
                if self.gave_up or self.step == self.total:
                    return

    def _keep_to_deadline(self) -> None:
        now = time.monotonic()
        if self.step == 1:  # which is slow, since it prepares the kernels
            self._after_first_step = now
        elif math.isfinite(self.deadline):
            steps_left = (self.deadline - now) * (self.step - 1) / (now - self._after_first_step)
            self.total = min(self._planned, self.step + max(0, int(steps_left)))
            self._monitor.total = self.total

    def _step(self, batch: TrainingBatch, caught: list[int]) -> int:
        """Trains on one batch. Returns the number of a signal that any process has caught, or 0."""
        self._set_learning_rates()
        self._train_mode()
        with seeded(self.loader.sampler.seed, self.world.rank, self.step, device=self.world.device):
            loss = self._loss(batch)
        # All processes learn of a bad loss or a signal together, so that none waits for one that has left.
        own_loss = loss.item()
        own_signal = caught[0] if caught else 0
        loss_sum, images, signalled_processes, signal_sum = self.world.sum(
            [own_loss, len(batch.images), bool(own_signal), own_signal]
        )
        if not math.isfinite(loss_sum):
            kept = f" The last good checkpoint is in {self.settings.out}." if self.header else ""
            raise DeploykitError(f"The loss is {loss_sum} at step {self.step + 1}; lower train.lr.{kept}")
        self._update_weights(loss)
        self.step += 1
        rate = self.optimizers[0].param_groups[0]["lr"]
        self._monitor.stepped(self.step, loss_sum / self.world.size, rate, int(images))
        if not signalled_processes:
            return 0
        return round(signal_sum / signalled_processes)

    def _set_learning_rates(self) -> None:
        share = learning_rate_share(self.step, self.total, self.settings)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["peak_lr"] * share

    def _update_weights(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()
        for module in self.student.modules():
            if isinstance(module, Quantizer):
                module.keep_valid()

    def _loss(self, batch: TrainingBatch) -> Tensor:
        """Adds up the weighted losses against the teacher's activations, the teacher's outputs and the labels."""
        settings = self.settings
        images, labels, taught = batch
        own_share = 1.0
        if settings.mixup:  # each image is blended with the one before it
            own_share = float(torch.distributions.Beta(settings.mixup, settings.mixup).sample())
            images = torch.lerp(images.roll(1, 0), images, own_share)
        outputs, teachers = self._forward(images)
        teachers = teachers or taught

        loss = torch.zeros((), device=images.device)
        if self.features:
            loss = loss + settings.feature_weight * self.features.loss()
        teacher_share = settings.distill or 0
        if teachers is not None:
            loss = loss + teacher_share * self.objective.distance(outputs, teachers, settings.temperature).mean()
        for wanted, share in ((labels, own_share), (labels.roll(1, 0), 1 - own_share)):
            if teacher_share < 1 and share:
                supervised = self.objective.supervised_loss(
                    outputs, wanted, settings.label_smoothing, self.class_weights
                )
                loss = loss + (1 - teacher_share) * share * supervised.mean()
        return loss

    def _forward(self, images: Tensor) -> tuple[Tensors, Tensors | None]:
        """Returns the outputs of the student, and those of the teacher if there is one."""
        amp = self.settings.amp
        precision = torch.float16 if amp == "float16" else torch.bfloat16
        recording = self.features.recording() if self.features else nullcontext()
        with torch.autocast(self.world.device.type, precision, enabled=amp != "none"), recording:
            outputs = self._parallel(images)
            if self.teacher is None:
                return outputs, None
            with torch.no_grad():
                return outputs, self.teacher(images)

    def _train_mode(self) -> None:
        self.student.train()
        for module in self.student.modules():
            if isinstance(module, Norm):
                module.live = bool(self.settings.live_norm)
            elif isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.train(bool(self.settings.live_norm))

    def _checkpoint(self) -> None:
        """Evaluates the student, and saves it as `last`, and also as `best` if no earlier one was as good."""
        if self.evaluate is None:
            return
        has_norms = any(isinstance(module, Norm) for module in self.student.modules())
        if self.step and self.settings.live_norm and has_norms:
            self._refresh_norms()
        self.world.share_buffers(self.student)
        scores = self.evaluate()
        if not math.isfinite(scores.loss):
            raise DeploykitError(f"The held-out loss is {scores.loss} after step {self.step}; lower train.lr.")
        metric = scores.metric if self.by_metric else None
        rank = [metric or 0, -scores.loss]  # the loss breaks ties
        is_best = self.best_rank is None or rank > self.best_rank
        self._monitor.evaluated(self.step, scores, is_best)
        if is_best:
            self.best_rank = rank
            self.best_step = self.step
            self.best_state = copy.deepcopy(self.student.state_dict())
            self._save("best")
        self._save("last")

    @torch.no_grad()
    def _refresh_norms(self) -> None:
        """Renews the running statistics. They lag behind quantized weights, which flip between levels at every step."""
        self._train_mode()
        with closing(self.loader.epoch(_REFRESH_EPOCH)) as batches:
            for images, *_ in islice(batches, _REFRESH_STEPS):
                self.student(images.float())

    def _save(self, name: str) -> None:
        if self.header and self.settings.out and self.world.is_main:
            progress = {
                "step": self.step,
                "best_step": self.best_step,
                "best_rank": self.best_rank,
                "scaler": self.scaler.state_dict(),
                "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            }
            header = self.header.model_copy(update={"curves": self.curves})
            saved = TrainingCheckpoint(header, self.weights.state_dict(), progress if name == "last" else None)
            write_training_checkpoint(self.settings.out / f"{name}.pt", saved)


@contextmanager
def _catching_signals(wanted: bool) -> Iterator[list[int]]:
    """Collects SIGINT and SIGTERM in the list that it yields, so that the loop can finish its step first."""
    caught: list[int] = []
    may_catch = wanted and threading.current_thread() is threading.main_thread()
    numbers = STOP_SIGNALS if may_catch else ()
    before = {number: signal.signal(number, lambda number, _: caught.append(number)) for number in numbers}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)

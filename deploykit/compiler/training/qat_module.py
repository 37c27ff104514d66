"""The module that `prepare_qat` returns: a simulation that behaves as any PyTorch module does."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor, nn

from deploykit.compiler.graphs.network import FromNormalised
from deploykit.compiler.meaning.prepared import PreparedModel
from deploykit.compiler.objectives.base import Tensors
from deploykit.compiler.planning.plan import Given
from deploykit.compiler.planning.training_checkpoints import RunHeader
from deploykit.compiler.quant.layer import Norm
from deploykit.compiler.quant.simulation import Simulation
from deploykit.compiler.training.qat_returns import FloatConventions
from deploykit.errors import ModelError, UsageError

STATE_FORMAT = 2
"""Users store the `state_dict`, so a change to its keys or their meaning needs a new number and a migration.

Training loops average whole states, so everything in it is a float that still reads the same after that.
"""


@dataclass(frozen=True)
class QatOrigin:
    """What an export needs besides the trained state. The float model in it is the reference of the accuracy gate."""

    header: RunHeader
    given: Given

    def __deepcopy__(self, _: object) -> Self:
        return self  # it never changes, so a copy of the module, such as its moving average, shares it

    def __reduce__(self) -> NoReturn:
        raise UsageError(
            "A module from prepare_qat cannot be pickled; save its state_dict(), and load that into a module that "
            "prepare_qat made from the same float weights."
        )


class QatModule(nn.Module):
    """A network with PACT quantizers, whose thresholds are among its parameters.

    It takes the normalised batches that the float model took. A detector or a segmenter returns what its float model
    did, and any other model the exported output as a tensor. In evaluation mode it computes what the engine will.
    """

    state_format: Tensor
    settings_sha256: Tensor
    float_weights_sha256: Tensor

    def __init__(self, simulation: Simulation, model: PreparedModel, origin: QatOrigin, freeze_norms: bool) -> None:
        super().__init__()
        self.origin = origin
        self.quantized = FromNormalised(simulation, model.objective, model.spec, model.preprocessing)
        self._quantizers = tuple(simulation.quantizers)  # finding them would walk all modules at every call
        self._time_first = model.network.time_first
        self._input_shape = model.spec.normalised_shape
        self._float_weights = _digest(model.origin.weights_sha256)
        target = origin.header.recipe.target
        simulation.simulate(target)
        self.register_load_state_dict_post_hook(_simulate_anew)  # type: ignore[no-untyped-call]
        settings = (target, sorted(simulation.widths.items()), sorted(simulation.kept_in_float), model.spec.shape)
        self.register_buffer("state_format", torch.tensor(float(STATE_FORMAT)))
        self.register_buffer("settings_sha256", _digest(repr(_plain(settings))))
        self.register_buffer("float_weights_sha256", self._float_weights.clone())
        for module in simulation.modules():
            if isinstance(module, Norm):
                module.live = not freeze_norms

        self.cpu().eval()
        example = torch.zeros(2, *self._input_shape)
        if self._time_first:
            example = example.transpose(1, 2).contiguous()
        self._conventions = FloatConventions(model, example)
        self._freeze_what_is_unused(example)

    @property
    def simulation(self) -> Simulation:
        simulation = self.quantized.network
        assert isinstance(simulation, Simulation)
        return simulation

    def forward(self, images: Any, targets: object = None) -> Any:
        """Runs a batch of normalised images or clips. Raises UsageError for another shape than the prepared one.

        One of torchvision's detectors also takes a list of images, and in training their targets, as it did in float.
        """
        if self._conventions.takes_lists and (targets is not None or not isinstance(images, Tensor)):
            return self._conventions.detect(self._run, images, targets, self.training)
        if targets is not None:
            raise UsageError("A module from prepare_qat takes only images; compute the loss from what it returns.")
        return self._conventions.returned(self._run(images))

    def _run(self, images: Tensor) -> Tensors:
        if self._time_first:
            images = images.transpose(1, 2)
        if images.shape[1:] != self._input_shape or not images.is_floating_point():
            raise UsageError(
                f"The module was prepared for normalised inputs of shape {self._input_shape}, and got {images.dtype} "
                f"of shape {tuple(images.shape[1:])}; for another size, give prepare_qat that `input_size`."
            )
        self._keep_thresholds_valid()
        outputs: Tensors = self.quantized(images)
        return outputs

    def trained_state(self) -> dict[str, Tensor]:
        """Copies the simulation's state to the CPU. Raises ModelError if it is not fit to be exported."""
        if not _same_bits(self.float_weights_sha256, self._float_weights):
            raise ModelError(
                "The loaded state_dict started from other float weights than this module did, so the accuracy gate "
                "has nothing to compare it with; load those weights into the model before calling prepare_qat."
            )
        self._keep_thresholds_valid()
        state = {key: tensor.detach().cpu().clone() for key, tensor in self.simulation.state_dict().items()}
        for key, _ in self.simulation.named_parameters():
            if not state[key].isfinite().all():
                raise ModelError(f"Training left NaN or infinity in {key}; train again with a lower learning rate.")
        return state

    def _keep_thresholds_valid(self) -> None:
        """Clamps the thresholds, whose bounds the user's optimizer does not know."""
        for quantizer in self._quantizers:
            quantizer.keep_valid()

    def _freeze_what_is_unused(self, example: Tensor) -> None:
        """Freezes the quantizers that only the other target uses. They get no gradient, and DDP would wait for one."""
        with torch.enable_grad():
            self.quantized.network.train()
            for module in self.modules():
                if isinstance(module, Norm):
                    module.eval()  # its statistics must not learn from the example
            torch.autograd.backward([output.sum() for output in self._run(example).values()])
        for quantizer in self._quantizers:
            for threshold in quantizer.parameters():
                threshold.requires_grad_(threshold.grad is not None)
        self.zero_grad()
        self.eval()

    def __getstate__(self) -> dict[str, Any]:
        """Puts the origin first, so that pickling meets its advice before the operators that cannot be pickled."""
        return {"origin": self.origin} | vars(self)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Moves the simulation too, and keeps it in float32. PyTorch's `to`, `cuda` and `half` all come here."""
        if fn(torch.zeros(1, device=self.simulation.device)).dtype != torch.float32:
            raise UsageError("A module from prepare_qat stays in float32; for mixed precision, use torch.autocast.")
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self.simulation.move(self.simulation.device)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *others: Any) -> None:
        state_format = round(float(state_dict.get(f"{prefix}state_format", STATE_FORMAT)))
        if state_format > STATE_FORMAT:
            raise ModelError(f"This state_dict has format {state_format}, which is too new; upgrade deploykit.")
        if state_format == 1:  # it holds the hashes as bytes
            state_dict[f"{prefix}state_format"] = torch.tensor(float(STATE_FORMAT))
            for key in (f"{prefix}settings_sha256", f"{prefix}float_weights_sha256"):
                state_dict[key] = _as_bits(state_dict[key].cpu().numpy().tobytes())
        if not _same_bits(state_dict.get(f"{prefix}settings_sha256", self.settings_sha256), self.settings_sha256):
            raise ModelError(
                "This state_dict is of another network, input size, bit width or target; "
                "call prepare_qat with the arguments that it was trained with."
            )
        super()._load_from_state_dict(state_dict, prefix, *others)


def _simulate_anew(module: QatModule, _: object) -> None:
    """Follows a loaded state, which may leave other layers in float."""
    module.simulation.simulate(module.origin.header.recipe.target)


def _plain(value: object) -> object:
    """Leaves out the names of tuple classes, so that renaming one does not outdate stored states."""
    return [_plain(part) for part in value] if isinstance(value, tuple | list) else value


def _digest(text: str) -> Tensor:
    return _as_bits(hashlib.sha256(text.encode()).digest())


def _as_bits(data: bytes) -> Tensor:
    return torch.tensor(np.unpackbits(np.frombuffer(data, np.uint8)), dtype=torch.float32)


def _same_bits(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.cpu() > 0.5, second.cpu() > 0.5)

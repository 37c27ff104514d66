"""The captured network with fake quantizers: what calibration measures, PACT trains and lowering reads."""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from deploykit.common.core.outputs import Outputs
from deploykit.common.core.precision import Target
from deploykit.compiler.objectives.base import GraphOutputs, Objective, Tensors
from deploykit.compiler.quant.folding import fold
from deploykit.compiler.quant.layer import Layer
from deploykit.compiler.quant.pact import Quantizer, Site
from deploykit.compiler.quant.placement import insert_quantizers
from deploykit.compiler.quant.smoothing import add_gains
from deploykit.compiler.quant.widths import WidthRules, Widths
from deploykit.errors import ModelError, first_line
from deploykit.spelling import flag

M = TypeVar("M", bound=nn.Module)

_TENSOR_CORE_CHANNELS = 16


class Simulation(nn.Module):
    """A trainable copy of a network, which computes in float except inside `with simulation.simulating(target)`.

    Raises:
        ModelError: The network has no layer to quantize.
        UsageError: A pattern of the rules matches no layer.
    """

    is_sensitive: Tensor
    """For each layer, 1 if it is one of `sensitive_layers`, so that a trained state carries those along."""

    def __init__(self, program: ExportedProgram, objective: Objective, rules: WidthRules) -> None:
        super().__init__()
        self.objective = objective
        self.body = fold(program)
        if not self.layers:
            raise ModelError(f"The model has no convolution or linear layer to quantize; use {flag('quant', 'none')}.")
        self.widths = rules.widths_of([layer.name for layer in self.layers])
        for layer in self.layers:
            layer.bits = self.widths[layer.name].weights
        insert_quantizers(self.body, {name: widths.activations for name, widths in self.widths.items()})
        add_gains(self.body)
        self.kept_in_float = rules.float_layers_of(self.widths)
        """The layers that the user has asked never to quantize."""
        self.sensitive_layers: tuple[str, ...] = ()
        """The layers that calibration has left in float."""
        self.register_buffer("is_sensitive", torch.zeros(len(self.layers)))
        self.eval()

    def forward(self, x: Tensor) -> GraphOutputs:
        outputs: GraphOutputs = self.body(x.to(self.device))
        return outputs

    def quantized_outputs(self, batches: Iterable[Tensor], target: Target, also_float: Collection[str] = ()) -> Outputs:
        """Runs these batches with a target's integers, and joins the outputs as arrays."""
        with self.simulating(target, also_float):
            return self.objective.run(self, batches)

    def observe(self, batch: Tensor, modules: Iterable[M], hook: Callable[[M, Tensor, Tensor], Any]) -> Tensors:
        """Runs a batch, and gives `hook` each of these modules with its input and its output, which it may replace."""
        with ExitStack() as hooks:
            for module in modules:
                hooks.enter_context(module.register_forward_hook(lambda own, x, output: hook(own, x[0], output)))
            return self.objective.named(self(batch))

    def margin_gradients(self, outputs: Tensors, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Differentiates the objective's margin by each tensor. Raises ModelError if an operator has none."""
        try:
            return torch.autograd.grad(self.objective.margin(outputs), tensors, materialize_grads=True)
        except RuntimeError as error:
            if "derivative for" not in str(error):
                raise
            raise ModelError(
                f"Quantizing needs the model's gradients, and the {first_line(error)}; write that step with other "
                f"operators, or use {flag('quant', 'none')}."
            ) from error

    @property
    def has_few_bits(self) -> bool:
        return any(min(widths) < 8 for widths in self.widths.values())

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def layers(self) -> list[Layer]:
        return [module for module in self.modules() if isinstance(module, Layer)]

    @property
    def sites(self) -> list[Site]:
        return [module for module in self.modules() if isinstance(module, Site)]

    @property
    def layers_and_sites(self) -> list[Layer | Site]:
        return [*self.layers, *self.sites]

    @property
    def quantizers(self) -> list[Quantizer]:
        return [module for module in self.modules() if isinstance(module, Quantizer)]

    def copy_of_body(self) -> fx.GraphModule:
        """Returns a body whose graph may be changed. It shares its modules with this one."""
        return fx.GraphModule(self.body, copy.deepcopy(self.body.graph))

    def leave_in_float(self, names: Collection[str]) -> None:
        """Sets `sensitive_layers`."""
        self.sensitive_layers = tuple(layer.name for layer in self.layers if layer.name in names)
        self.is_sensitive.copy_(torch.tensor([layer.name in names for layer in self.layers]))

    def float_layers(self, target: Target, also_float: Collection[str] = ()) -> frozenset[str]:
        """Names the layers that a target computes in float. A GPU's narrow ones are among them."""
        layers = self.kept_in_float.union(self.sensitive_layers, also_float)
        return layers.union(self._narrow_layers()) if target == "gpu" else layers

    def _narrow_layers(self) -> Iterator[str]:
        """Names the layers that are faster in float16 than in int8 on a GPU, by the rule of NVIDIA's ModelOpt.

        The int8 kernels of tensor cores work on 16 channels at a time, so TensorRT would pad a narrower layer and
        convert its tensors on both sides. The stem is narrow too, but has int8 kernels of its own. A layer of fewer
        than 8 bits is never left out, since it was trained to work only with its rounding.
        """
        for position, layer in enumerate(self.layers):
            is_narrow = min(len(layer.input_mean), len(layer.weight)) < _TENSOR_CORE_CHANNELS
            is_stem = position == 0 and layer.is_conv
            if is_narrow and not is_stem and self.widths[layer.name] == Widths():
                yield layer.name

    def simulate(self, target: Target, also_float: Collection[str] = ()) -> None:
        """Computes with a target's integers from now on, except in its `float_layers`."""
        in_float = self.float_layers(target, also_float)
        for layer in self.layers:
            layer.target = None if layer.name in in_float else target
        for site in self.sites:
            site.target = target if site.applies(target, in_float) else None

    @contextmanager
    def simulating(self, target: Target, also_float: Collection[str] = ()) -> Iterator[None]:
        """Computes with a target's integers, as after `simulate`, but only inside the block."""
        before = {module: module.target for module in self.layers_and_sites}
        self.simulate(target, also_float)
        try:
            yield
        finally:
            for module, earlier_target in before.items():
                module.target = earlier_target

    def move(self, device: torch.device) -> None:
        """Moves it to a device, with the tensors that the graph creates: capture bakes their device in."""
        self.to(device)
        for node in self.body.graph.nodes:
            if "device" in node.kwargs:
                node.update_kwarg("device", device)
        self.body.recompile()

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *others: Any) -> None:
        if f"{prefix}is_sensitive" not in state and any(key.startswith(prefix) for key in state):
            self._migrate(state, prefix)
        super()._load_from_state_dict(state, prefix, *others)
        marks = self.is_sensitive.tolist()
        self.leave_in_float({layer.name for layer, mark in zip(self.layers, marks, strict=True) if mark > 0.5})

    def _migrate(self, state: dict[str, Tensor], prefix: str) -> None:
        """Completes a state of deploykit 0.1 or 0.2, which had fewer gains, and thresholds at more sites."""
        own = self.state_dict(prefix=prefix)
        for key in state.keys() - own.keys():
            if key.startswith(f"{prefix}body.site_"):
                del state[key]
        neutral = {"gain": 1, "bias_correction": 0, "is_sensitive": 0}
        for key in own.keys() - state.keys():
            if (kind := key.rpartition(".")[2]) in neutral:
                state[key] = torch.full_like(own[key], neutral[kind])

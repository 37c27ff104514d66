"""Distils activations as well as scores. With little data they tell a low-bit student far more of its teacher."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain

import torch
from torch import Tensor, nn

from deploykit.common.config.training import AUTO_FEATURES
from deploykit.compiler.quant.pact import Site
from deploykit.compiler.quant.placement import sites_after_sums
from deploykit.compiler.quant.simulation import Simulation
from deploykit.errors import UsageError, join_first


class FeatureDistillation:
    """Pairs the activations of a simulation with those of its own float copy, by their names in a calibration table."""

    def __init__(self, student: nn.Module, teacher: nn.Module, pattern: str) -> None:
        sites, teacher_sites = _sites(student), _sites(teacher)
        if pattern == AUTO_FEATURES:
            names = _block_outputs(student) or list(sites)
        else:
            names = [name for name in sites if re.search(pattern, name)]
        if not names:
            known = join_first(reversed(sites), 6)
            raise UsageError(f"train.features: {pattern!r} matches no activation; the last ones are {known}.")
        self._pairs = [(sites[name], teacher_sites[name]) for name in names]
        self._seen: dict[nn.Module, Tensor] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Keeps the chosen activations of both networks while they run inside the block."""
        with ExitStack() as hooks:
            for site in chain(*self._pairs):
                hooks.enter_context(site.register_forward_pre_hook(lambda own, x: self._seen.update({own: x[0]})))
            yield

    def loss(self) -> Tensor:
        """Returns the squared error over the teacher's energy, averaged over the pairs that were last recorded."""
        errors = []
        for pair in self._pairs:
            student, teacher = (self._seen.pop(site).float() for site in pair)
            errors.append(nn.functional.mse_loss(student, teacher) / teacher.square().mean().clamp(min=1e-12))
        return torch.stack(errors).mean()


def _sites(network: nn.Module) -> dict[str, Site]:
    """Finds the first site of each activation, by its name without the `@bits` that a narrow quantizer adds."""
    sites: dict[str, Site] = {}
    for module in network.modules():
        if isinstance(module, Site):
            sites.setdefault(module.quantizer.name.partition("@")[0], module)
    return sites


def _block_outputs(network: nn.Module) -> list[str]:
    """Names the outputs of the residual blocks. With few bits only the last third, so the others are free to change."""
    simulation = next(module for module in network.modules() if isinstance(module, Simulation))
    sites = sites_after_sums(simulation.body)
    names = list(dict.fromkeys(site.quantizer.name.partition("@")[0] for site in sites))
    return names[2 * len(names) // 3 :] if simulation.has_few_bits else names

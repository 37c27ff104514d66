"""Distils activations as well as scores. With little data they tell a low-bit student far more of its teacher."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from deploykit.common.config.training import AUTO_FEATURES
from deploykit.compiler.quant.pact import Site
from deploykit.compiler.quant.placement import sites_after_sums
from deploykit.compiler.quant.simulation import Simulation
from deploykit.errors import UsageError, join_first


class Features:
    """Pairs the activations of a simulation with those of its own float copy, by their names in a calibration table."""

    def __init__(self, student: nn.Module, teacher: nn.Module, pattern: str) -> None:
        self._student_sites = _sites(student)
        self._teacher_sites = _sites(teacher)
        if pattern == AUTO_FEATURES:
            self._names = _block_outputs(student) or list(self._student_sites)
        else:
            self._names = [name for name in self._student_sites if re.search(pattern, name)]
        self._student_seen: dict[str, Tensor] = {}
        self._teacher_seen: dict[str, Tensor] = {}
        if not self._names:
            known = join_first(reversed(self._student_sites), 6)
            raise UsageError(f"train.features: {pattern!r} matches no activation; the last ones are {known}.")

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Keeps the chosen activations of both networks while they run inside the block."""
        with ExitStack() as hooks:
            for sites, seen in ((self._student_sites, self._student_seen), (self._teacher_sites, self._teacher_seen)):
                for name in self._names:
                    hooks.enter_context(sites[name].register_forward_pre_hook(partial(_keep, seen, name)))
            yield

    def loss(self) -> Tensor:
        """Returns the squared error over the teacher's energy, averaged over the pairs that were last recorded."""
        errors = []
        for name in self._names:
            student = self._student_seen.pop(name).float()
            teacher = self._teacher_seen.pop(name).float()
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


def _keep(seen: dict[str, Tensor], name: str, _: nn.Module, inputs: tuple[Tensor]) -> None:
    seen[name] = inputs[0]

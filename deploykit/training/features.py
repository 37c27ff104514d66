"""Distils activations as well as scores. With little data they tell a low-bit student far more of its teacher."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from deploykit.errors import UsageError, some
from deploykit.quant.pact import Site


class Features:
    """Pairs the activations of a simulation with those of its own float copy, by their names in a calibration table."""

    def __init__(self, student: nn.Module, teacher: nn.Module, pattern: str) -> None:
        self._sites = [_sites(student), _sites(teacher)]
        self._names = [name for name in self._sites[0] if re.search(pattern, name)]
        self._seen: list[dict[str, Tensor]] = [{}, {}]
        if not self._names:
            known = some(reversed(self._sites[0]), 6)
            raise UsageError(f"train.features: {pattern!r} matches no activation; the last ones are {known}.")

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for sites, seen in zip(self._sites, self._seen, strict=True):
                for name in self._names:
                    hooks.enter_context(sites[name].register_forward_pre_hook(partial(_keep, seen, name)))
            yield

    def loss(self) -> Tensor:
        """Of what was last recorded: the squared error as a share of the teacher's energy, averaged over the pairs."""
        pairs = [(self._seen[0].pop(name).float(), self._seen[1].pop(name).float()) for name in self._names]
        errors = [
            nn.functional.mse_loss(ours, theirs) / theirs.square().mean().clamp(min=1e-12) for ours, theirs in pairs
        ]
        return torch.stack(errors).mean()


def _sites(network: nn.Module) -> dict[str, Site]:
    sites: dict[str, Site] = {}
    for module in network.modules():
        if isinstance(module, Site):
            sites.setdefault(module.quantizer.name.partition("@")[0], module)
    return sites


def _keep(seen: dict[str, Tensor], name: str, _: nn.Module, inputs: tuple[Tensor]) -> None:
    seen[name] = inputs[0]

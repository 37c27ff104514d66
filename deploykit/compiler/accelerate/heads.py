"""Cuts a network short after a block, and fits a new linear head to what that block gives."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from deploykit.compiler.accelerate.blocks import first_tensor
from deploykit.compiler.graphs.network import Network
from deploykit.compiler.objectives.base import GraphOutputs

HEAD_LAYER = "refitted_head"
"""The name that the quantizer knows the new head by."""

_PENALTIES = (0.003, 0.01, 0.03, 0.1, 0.3, 1, 3)  # in mean eigenvalues of the features' Gram matrix


@dataclass(frozen=True)
class Cut:
    block: str
    head: nn.Linear


class CutNetwork(Network):
    """Answers from a block's features. The blocks after it still run, and the quantizer drops them as dead code."""

    def cut_at(self, cut: Cut) -> None:
        self.block = cut.block
        self.added = nn.ModuleDict({HEAD_LAYER: cut.head})

    def call_model(self, batch: Tensor) -> GraphOutputs:
        with pooled_features(self.model, [self.block]) as features:
            self.model(batch)
        return self.objective.from_linear(self.added[HEAD_LAYER](features[self.block]))


@contextmanager
def pooled_features(module: nn.Module, blocks: Sequence[str]) -> Iterator[dict[str, Tensor]]:
    """Yields a dict, which each call of the module fills with one row of features for each input, by block."""
    features: dict[str, Tensor] = {}

    def keep(name: str, _: nn.Module, __: object, returned: object) -> None:
        output = first_tensor(returned)
        assert output is not None
        if output.ndim == 3:  # tokens, of which the first is usually the class token
            features[name] = torch.cat([output[:, 0], output.mean(dim=1)], dim=1)
        else:
            features[name] = output.mean(dim=tuple(range(2, output.ndim)))

    with ExitStack() as hooks:
        for name in blocks:
            hooks.enter_context(module.get_submodule(name).register_forward_hook(partial(keep, name)))
        yield features


def fit_head(features: Tensor, wanted: Tensor) -> tuple[nn.Linear, Tensor]:
    """Fits a head by ridge regression, with the penalty that does best on inputs that are left out.

    Args:
        features: One row for each input.
        wanted: What the head should give for each, which is the reference's logits or vector.

    Returns:
        The head, and for each input what a head fitted to all the other inputs gives for it. Those outputs are as
        good as held out, and ridge regression has them in closed form.
    """
    features, wanted = features.double(), wanted.double()
    centre, spread = features.mean(dim=0), features.std(dim=0)
    spread = spread + 0.1 * spread.mean() + 1e-12  # or a nearly dead channel would get a huge weight
    standard, offset = (features - centre) / spread, wanted.mean(dim=0)
    eigenvalues, directions = torch.linalg.eigh(standard @ standard.T)
    eigenvalues = eigenvalues.clamp(min=0)
    projected = directions.T @ (wanted - offset)

    def left_out_errors(penalty: Tensor) -> Tensor:
        shrinking = eigenvalues / (eigenvalues + penalty)
        errors = wanted - offset - directions @ (shrinking[:, None] * projected)
        leverages = 1 / len(features) + directions.square() @ shrinking
        return torch.div(errors, 1 - leverages[:, None])

    penalties = [share * eigenvalues.mean().clamp(min=1e-12) for share in _PENALTIES]
    best = min(penalties, key=lambda penalty: float(left_out_errors(penalty).square().sum()))
    weight = (standard.T @ (directions @ (projected / (eigenvalues + best)[:, None]))).T / spread
    head = nn.Linear(features.shape[1], wanted.shape[1])
    head.load_state_dict({"weight": weight, "bias": offset - weight @ centre})
    return head, (wanted - left_out_errors(best)).float()

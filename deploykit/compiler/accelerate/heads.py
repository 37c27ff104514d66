"""The two small layers that are fitted to a block's features: a new head, and a measure of familiarity."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_PENALTIES = (0.003, 0.01, 0.03, 0.1, 0.3, 1, 3)  # in mean eigenvalues of the features' Gram matrix
EXAMPLES = 512
"""How many inputs `Familiarity` should be given."""


class Familiarity(nn.Module):
    """Gives the cosine between an input's features and the nearest of some examples' (Sun et al. 2022)."""

    centre: Tensor
    examples: Tensor

    def __init__(self, features: Tensor) -> None:
        super().__init__()
        self.register_buffer("centre", features.mean(dim=0))
        self.register_buffer("examples", functional.normalize(features - self.centre).T.contiguous())

    def forward(self, features: Tensor) -> Tensor:
        cosines = functional.normalize(features - self.centre, eps=1e-4) @ self.examples
        return 1 + cosines.amax(dim=1, keepdim=True)


def fit_head(features: Tensor, wanted: Tensor) -> nn.Linear:
    """Fits a head by ridge regression, with the penalty that does best on inputs that are left out.

    `features` has a row for each input, and `wanted` the logits or values that the head should give for it. Ridge
    regression has the errors of leaving each input out in closed form.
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
    return head

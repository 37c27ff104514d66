"""The two small layers that are fitted to a block's features: a new head, and a measure of novelty."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_PENALTIES = (0.003, 0.01, 0.03, 0.1, 0.3, 1, 3)  # in mean eigenvalues of the features' Gram matrix
_MOST_DIRECTIONS = 128


class Novelty(nn.Module):
    """Measures how unlike some examples an input's features are. It is near 0 for the examples themselves.

    It is the share of the features that lies outside the examples' principal directions (Wang et al. 2022, ViM). A
    convolutional network's features of noise lie inside those, so a head that knows some `strangers` adds to it.
    """

    scale: Tensor
    directions: Tensor
    weight: Tensor
    bias: Tensor

    def __init__(self, examples: Tensor, strangers: Tensor) -> None:
        super().__init__()
        self.register_buffer("scale", 1 / _spread(examples))
        directions = torch.linalg.svd(functional.normalize(examples * self.scale), full_matrices=False).Vh
        self.register_buffer("directions", directions[: max(1, min(_MOST_DIRECTIONS, len(directions) // 4))].clone())
        is_strange = torch.cat([torch.zeros(len(examples), 1), torch.ones(len(strangers), 1)])
        head = fit_head(torch.cat([examples, strangers]), is_strange - 0.5)
        self.register_buffer("weight", head.weight.detach())
        self.register_buffer("bias", head.bias.detach())

    def forward(self, features: Tensor) -> Tensor:
        unit = features * self.scale
        unit = unit / (_length(unit) + 1e-4)
        outside = _length(unit - unit @ self.directions.T @ self.directions)
        return outside + ((features * self.weight).sum(dim=1, keepdim=True) + self.bias).clamp(0, 1)


def _length(rows: Tensor) -> Tensor:
    return (rows * rows).sum(dim=1, keepdim=True).sqrt()


def _spread(features: Tensor) -> Tensor:
    deviation = features.std(dim=0)
    return deviation + 0.1 * deviation.mean() + 1e-12  # or a nearly dead channel would get a huge weight


def fit_head(features: Tensor, wanted: Tensor) -> nn.Linear:
    """Fits a head by ridge regression, with the penalty that does best on inputs that are left out.

    `features` has a row for each input, and `wanted` the logits or values that the head should give for it. Ridge
    regression has the errors of leaving each input out in closed form.
    """
    features, wanted = features.double(), wanted.double()
    centre, spread = features.mean(dim=0), _spread(features)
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

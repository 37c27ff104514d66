"""Rounds a convolution's weights so that their errors cancel on smooth inputs.

Neighbouring pixels are correlated, and so are a photo's colour channels. Each tap is rounded in turn, and the taps
still to come absorb its error, by the update of Optimal Brain Quantization. A fixed model of that correlation stands
in for measured covariances, so the result depends on the weights alone.
"""

from functools import cache

import torch
from torch import Tensor

_NEIGHBOUR_CORRELATION_IN_PHOTOS = 0.95
_NEIGHBOUR_CORRELATION_IN_FEATURES = 0.8
_COLOUR_CORRELATION = 0.95


@cache
def _feedback(kernel: tuple[int, ...], colours: int, device: torch.device) -> Tensor:
    """Returns a matrix whose row i says how much of tap i's error each later tap takes."""
    taps = torch.cartesian_prod(*map(torch.arange, kernel)).view(-1, len(kernel)).double()
    across_colours = torch.full((colours, colours), _COLOUR_CORRELATION, dtype=torch.float64).fill_diagonal_(1)
    correlation = _NEIGHBOUR_CORRELATION_IN_PHOTOS if colours > 1 else _NEIGHBOUR_CORRELATION_IN_FEATURES
    covariance = torch.kron(across_colours, correlation ** torch.cdist(taps, taps))
    factor = torch.linalg.cholesky(torch.linalg.inv(covariance), upper=True)
    feedback: Tensor = (factor / factor.diagonal()[:, None]).float().to(device)
    return feedback


def round_with_feedback(steps: Tensor, limit: int) -> Tensor:
    """Rounds `steps`, a weight divided by its scale, to whole numbers from `-limit` to `limit`."""
    kernel = tuple(steps.shape[2:])
    if steps.shape[2:].numel() == 1:
        return steps.clamp(-limit, limit).round_()
    colours = 3 if steps.shape[1] == 3 else 1
    feedback = _feedback(kernel, colours, steps.device)
    taps = steps.reshape(-1, len(feedback)).T.clone(memory_format=torch.contiguous_format)
    for position, tap in enumerate(taps):
        rounded = tap.clamp(-limit, limit).round_()
        taps[position + 1 :].addr_(feedback[position, position + 1 :], rounded - tap)
        tap.copy_(rounded)
    return torch.empty_like(steps).copy_(taps.T.reshape(steps.shape))

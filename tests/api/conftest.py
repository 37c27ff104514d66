import numpy as np
import pytest
import torch

from tests.support import PREPROCESSING, leaves, tiny_model


@pytest.fixture(scope="session")
def pixels():
    return leaves(40, start=900)


@pytest.fixture(scope="session")
def normalised(pixels):
    """By torchvision's formula, and not by ours."""
    scaled = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (PREPROCESSING.mean, PREPROCESSING.std))
    return (scaled - mean) / std


@pytest.fixture(scope="session")
def logits(normalised):
    with torch.no_grad():
        return tiny_model()(normalised)


@pytest.fixture(scope="session")
def labels(logits):
    """The float model is right on 30 of the 40."""
    best = logits.argmax(1).numpy()
    return np.where(np.arange(40) < 30, best, (best + 1) % 10)

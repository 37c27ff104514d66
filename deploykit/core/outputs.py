"""What a network gives."""

from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

Logits: TypeAlias = NDArray[np.float32]
Score = Literal["softmax", "sigmoid", "none"]
OUTPUT_NAME = "logits"

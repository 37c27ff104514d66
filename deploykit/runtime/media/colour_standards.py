"""DALI turns all video into RGB by the standard BT.601. Most HD video is BT.709, and one matrix corrects that."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

ColourStandard = Literal["BT.601", "BT.709"]

STANDARD_OF_TAG: dict[int, ColourStandard] = {1: "BT.709", 2: "BT.601", 5: "BT.601", 6: "BT.601"}
"""By FFmpeg's numbers for BT.709, no tag, BT.470BG and SMPTE 170M."""

HDR_TRANSFERS = (16, 18)
"""FFmpeg's numbers for the transfer curves PQ and HLG."""

SHIFT_TOWARDS_FFMPEG = -0.5
"""In levels of 255. FFmpeg, which training and the CPU front end read with, is one level darker than the formula when
it converts a frame at its own size, and exact when it also scales it. This lies halfway between the two."""

_RED_AND_BLUE_IN_LUMA = {"BT.601": (0.299, 0.114), "BT.709": (0.2126, 0.0722)}


def correction_to(standard: ColourStandard) -> NDArray[np.float64]:
    """Takes RGB that was decoded by BT.601 back to YCbCr, and from there to RGB by `standard`."""
    return np.asarray(np.linalg.inv(_rgb_to_ycbcr(standard)) @ _rgb_to_ycbcr("BT.601"))


def _rgb_to_ycbcr(standard: ColourStandard) -> NDArray[np.float64]:
    red, blue = _RED_AND_BLUE_IN_LUMA[standard]
    luma = np.array([red, 1 - red - blue, blue])
    blue_difference = (np.array([0, 0, 1]) - luma) / (2 * (1 - blue))
    red_difference = (np.array([1, 0, 0]) - luma) / (2 * (1 - red))
    return np.stack([luma, blue_difference, red_difference])

"""Gives a detector's boxes ids that last from frame to frame, with the ByteTrack of the `trackers` library."""

from dataclasses import replace
from itertools import count

import numpy as np

from deploykit.common.host.libraries import import_library
from deploykit.errors import explaining
from deploykit.results import Result

WEAKEST_BOX = 0.1
"""ByteTrack follows an object through the frames in which its box is weak, so it gets boxes from this score on."""

_LONGEST_STEP_SECONDS = 0.4  # the library drops each track that is a second old before it matches any
# Without its dependencies, because it asks for the OpenCV that needs a screen's libraries.
_INSTALL = "pip install supervision opencv-python-headless && pip install --no-deps trackers"


class Tracker:
    """Follows the objects of one video. Only a box that reaches `threshold` starts a track, or is shown."""

    def __init__(self, threshold: float) -> None:
        with explaining("Tracking needs further packages"):
            library = import_library("trackers", _INSTALL)
        threshold = float(np.float32(threshold))  # as supervision holds the scores
        self._threshold = threshold
        self._tracker = library.ByteTrackTracker(
            track_activation_threshold=threshold, high_conf_det_threshold=threshold
        )
        self._ids = count(1)
        self._start = self._clock = 0.0

    def __call__(self, result: Result) -> Result:
        """Takes each frame's result in turn. Returns it without its weak boxes, and with a track for the others."""
        boxes = result.to_supervision()
        boxes.data["row"] = np.arange(len(boxes))
        start = result.start or 0
        self._start, self._clock = start, self._clock + min(start - self._start, _LONGEST_STEP_SECONDS)
        tracked = self._tracker.update(boxes, timestamp=self._clock)
        # The library numbers a track from its second frame on. Its new tracks stand in the order of their boxes.
        new = (track for track in self._tracker.tracks if track.tracker_id == -1)
        shown = {}
        for _, _, score, _, id, data in tracked:
            if score >= self._threshold:
                if id == -1:
                    id = next(new).tracker_id = next(self._ids)
                shown[data["row"]] = replace(result.predictions[data["row"]], track=int(id))
        return replace(result, predictions=tuple(shown[row] for row in sorted(shown)))

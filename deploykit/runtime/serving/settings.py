"""The settings of `deploykit serve`, and the error that refuses a request."""

from dataclasses import dataclass, field
from typing import Literal

from deploykit.common.core.limits import Limits, limits_for_uploads

LogFormat = Literal["text", "json", "none"]


@dataclass(frozen=True)
class ServerSettings:
    watch: bool = False
    """Whether a bundle is loaded anew when its files change."""
    watch_seconds: float = 1
    """The time between two looks at the files. They must be the same in both before they are loaded."""
    log_format: LogFormat = "text"
    log_answers: bool = False
    audit: float = 0
    """The share of the inputs that also run through the float model."""
    token: str | None = field(default=None, repr=False)
    limits: Limits = field(default_factory=limits_for_uploads)
    max_upload_bytes: int = 250 * 10**6
    max_in_flight_bytes: int = 10**9
    """The most that the bodies and answers of all requests may take together, in memory or on disk."""
    max_queue: int = 128
    """The most inputs that may be uploading, waiting or running at once."""
    max_videos: int = 8
    """The most inputs in the queue that may be videos."""
    max_wait_seconds: float = 0.002
    """How long an input may wait for its batch to fill."""
    stall_seconds: float = 30
    """An upload that sends nothing for so long gives up its place, and so does a client that stops reading."""
    min_bytes_a_second: float = 8000
    """An upload that falls `stall_seconds` behind this rate gives up its place."""
    header_seconds: float = 20
    """A connection is closed if a request's headers take longer to arrive."""
    drain_seconds: int = 20
    """How long the requests in flight may go on after a signal to stop."""


class RefusedError(Exception):
    """Becomes a response with this status, and the message as its `error`."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

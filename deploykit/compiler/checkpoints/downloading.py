"""Downloads one file, and tries again after a fault that may pass."""

import logging
import math
import time
from contextlib import suppress
from pathlib import Path

import requests
import urllib3

from deploykit.common.host.progress import meter
from deploykit.errors import ModelError, writing

log = logging.getLogger(__name__)

RETRY_DELAYS_SECONDS: tuple[float, ...] = (1, 2, 4)
_LONGEST_WAIT_SECONDS = 300
_TIMEOUT_SECONDS = 30
_CHUNK_BYTES = 2**20
_TIMEOUT_OR_RATE_LIMIT = (408, 429)


def download(url: str, destination: Path, name: str) -> None:
    """Writes the bytes as they are sent, also under a `Content-Encoding`. `name` is the URL without its secrets."""
    for attempt, delay in enumerate((*RETRY_DELAYS_SECONDS, None), 1):
        try:
            _download_once(url, destination)
            return
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            # The library's own message would repeat the URL, with its credentials.
            response = getattr(error, "response", None)
            status = None if response is None else response.status_code
            cause = f"HTTP {status}" if status else type(error).__name__
            may_pass = not status or status >= 500 or status in _TIMEOUT_OR_RATE_LIMIT
            if delay is None or not may_pass:
                raise ModelError(f"Cannot download {name}: {cause}, on attempt {attempt}.") from None
            wait = max(delay, _asked_wait_seconds(response))
            if wait > _LONGEST_WAIT_SECONDS:
                raise ModelError(f"Cannot download {name}: {cause}; its server asks to wait {wait:.0f} s.") from None
            log.warning("The download failed (%s); trying again in %.3g s.", cause, wait)
            time.sleep(wait)


def _download_once(url: str, destination: Path) -> None:
    with requests.get(url, headers={"Accept-Encoding": "identity"}, stream=True, timeout=_TIMEOUT_SECONDS) as response:
        response.raise_for_status()
        progress = meter("Downloading, MB", math.ceil((response.raw.length_remaining or 0) / _CHUNK_BYTES) or None)
        with writing(destination), destination.open("wb") as file, progress as advance:
            for chunk in response.raw.stream(_CHUNK_BYTES, decode_content=False):
                file.write(chunk)
                advance(1)


def _asked_wait_seconds(response: requests.Response | None) -> float:
    if response is not None and "Retry-After" in response.headers:
        with suppress(urllib3.exceptions.InvalidHeader):
            return urllib3.Retry().parse_retry_after(response.headers["Retry-After"])
    return 0

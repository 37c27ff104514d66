"""`deploykit serve`."""

import os
from typing import Annotated

from typer import Option

from deploykit.api.opening import open_cascade
from deploykit.cli.options import (
    BundleOption,
    DeviceOption,
    FrontEndOption,
    KeyframesOption,
    PrecisionOption,
    RuntimeOption,
    ThresholdOption,
    bundle_path,
)
from deploykit.core.tensor_names import network_name
from deploykit.errors import UsageError
from deploykit.serving.settings import ServerSettings


def serve(
    bundle: BundleOption = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    token: Annotated[
        str | None, Option(help="A bearer token that clients must send. Better: $DEPLOYKIT_TOKEN.")
    ] = None,
    name: Annotated[str, Option(help="The model's name in the inference protocol.")] = ServerSettings.name,
    max_upload_mb: Annotated[
        float, Option(min=0.001, max=1e9, help="The largest request.")
    ] = ServerSettings.max_upload_bytes / 1e6,
    max_queue: Annotated[
        int, Option(min=1, help="The most inputs that upload, wait or run at once.")
    ] = ServerSettings.max_queue,
    max_videos: Annotated[int, Option(min=1, help="How many of those may be videos.")] = ServerSettings.max_videos,
    max_wait_ms: Annotated[
        float, Option(min=0, max=60_000, help="How long a batch may wait to fill.")
    ] = ServerSettings.max_wait_seconds * 1e3,
    drain_seconds: Annotated[
        int, Option(min=0, help="How long requests in flight may go on after SIGTERM.")
    ] = ServerSettings.drain_seconds,
    runtime: RuntimeOption = "auto",
    frontend: FrontEndOption = "auto",
    device: DeviceOption = "auto",
    precision: PrecisionOption = "auto",
    threshold: ThresholdOption = None,
    keyframes: KeyframesOption = False,
) -> None:
    """Answer over HTTP.

    It has POST /predict, the Open Inference Protocol, and a page to drop files on.

    Example: deploykit serve --port 8000
    """
    from deploykit.serving.server import bound_socket, run
    from deploykit.serving.service import Service

    network_name(name)  # refuses a bad name before the model loads
    settings = ServerSettings(
        name=name,
        token=_chosen_token(token),
        max_upload_bytes=round(max_upload_mb * 1e6),
        max_queue=max_queue,
        max_videos=max_videos,
        max_wait_seconds=max_wait_ms / 1e3,
        drain_seconds=drain_seconds,
    )
    with bound_socket(host, port) as listener:
        cascade = open_cascade(bundle_path(bundle), runtime, frontend, device, precision, threshold, keyframes)
        run(Service(cascade, settings), listener)


def _chosen_token(option: str | None) -> str | None:
    token = os.environ.get("DEPLOYKIT_TOKEN") if option is None else option
    if token is None:
        return None
    if not token.strip():  # as from a variable that was never set
        raise UsageError("The token is empty; give one, or leave out --token and unset DEPLOYKIT_TOKEN.")
    return token.strip()

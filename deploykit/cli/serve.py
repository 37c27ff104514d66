"""`deploykit serve`."""

import logging
import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from deploykit.cli import options
from deploykit.cli.options import bundle_path
from deploykit.common.core.tensor_names import MODEL_NAME, network_name
from deploykit.errors import UsageError
from deploykit.runtime.serving.settings import LogFormat, ServerSettings

log = logging.getLogger(__name__)

_USUAL_NAME = "model"
_USUAL_IN_FLIGHT_MB = ServerSettings.max_in_flight_bytes / 1e6


def serve(
    folders: Annotated[list[str] | None, Argument(metavar="[BUNDLE]...", help="The same as --bundle.")] = None,
    bundle: Annotated[
        list[str] | None,
        Option(
            "--bundle",
            "-b",
            metavar="[NAME=]BUNDLE",
            help="A bundle to serve; repeat it for several. Default: $DEPLOYKIT_BUNDLE, else ./bundle.",
        ),
    ] = None,
    watch: Annotated[bool, Option("--watch", help="Load a bundle anew when its files change.")] = False,
    log_format: Annotated[LogFormat, Option(help="The line on stdout for each request.")] = ServerSettings.log_format,
    log_answers: Annotated[bool, Option("--log-answers", help="Add each answer to that line.")] = False,
    audit: Annotated[
        float, Option(min=0, max=1, metavar="SHARE", help="Also run this share of the inputs through float, when idle.")
    ] = 0,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    token: Annotated[
        str | None, Option(help="A bearer token that clients must send. Better: $DEPLOYKIT_TOKEN.")
    ] = None,
    name: Annotated[str | None, Option(help="The name of a single model. Default: model.")] = None,
    max_upload_mb: Annotated[
        float, Option(min=0.001, max=1e9, help="The largest request.")
    ] = ServerSettings.max_upload_bytes / 1e6,
    max_in_flight_mb: Annotated[
        float | None,
        Option(
            min=0.001,
            max=1e9,
            help="The most that all bodies and answers take at once. Default: 1000, or twice --max-upload-mb.",
        ),
    ] = None,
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
    runtime: options.Runtime = "auto",
    frontend: options.FrontEnd = "auto",
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    threshold: options.Threshold = None,
    keyframes: options.Keyframes = False,
) -> None:
    """Answer over HTTP.

    It has POST /predict, the Open Inference Protocol, and a page to drop files on. SIGHUP loads the bundles anew.

    Example: deploykit serve --port 8000
    """
    from deploykit.common.bundle.reader import Bundle
    from deploykit.runtime.inference.cascade import Cascade
    from deploykit.runtime.serving.server import bound_socket, run
    from deploykit.runtime.serving.service import Service

    def open_bundle(path: Path) -> Cascade:
        # Resolved once, so that all files come from one version even if a link is moved during the load.
        opened = Bundle.open(path.resolve()).with_threshold(threshold).with_keyframes(keyframes)
        cascade = Cascade.open(opened, runtime, frontend, device, precision, settings.limits)
        log.info("%s, from %s", cascade, opened.folder)
        return cascade

    if log_answers and log_format == "none":
        raise UsageError("--log-answers adds to the log, which --log-format none turns off; give only one of them.")
    bundles = _bundles_by_name([*(folders or []), *(bundle or [])], name)
    max_in_flight_mb = max_in_flight_mb or max(_USUAL_IN_FLIGHT_MB, 2 * max_upload_mb)
    settings = ServerSettings(
        watch=watch,
        log_format=log_format,
        log_answers=log_answers,
        audit=audit,
        token=_chosen_token(token),
        max_upload_bytes=round(max_upload_mb * 1e6),
        max_in_flight_bytes=round(max_in_flight_mb * 1e6),
        max_queue=max_queue,
        max_videos=max_videos,
        max_wait_seconds=max_wait_ms / 1e3,
        drain_seconds=drain_seconds,
    )
    with bound_socket(host, port) as listener:
        run(Service(bundles, open_bundle, settings), listener)


def _bundles_by_name(arguments: list[str], only_name: str | None) -> dict[str, Path]:
    """Names the bundles. A single one without a name is `model`, and one of several is called after its folder."""
    given = [_name_and_path(each) for each in arguments] or [(None, bundle_path(None))]
    if only_name is not None and (len(given) > 1 or given[0][0]):
        raise UsageError("--name is for one bundle that has no name; write -b NAME=BUNDLE for each instead.")
    if len(given) == 1 and given[0][0] is None:
        given = [(_USUAL_NAME if only_name is None else only_name, given[0][1])]

    bundles: dict[str, Path] = {}
    for name, path in given:
        if name is None:
            name = path.absolute().name
            if not MODEL_NAME.fullmatch(name):
                raise UsageError(f"The folder {path} gives no name for a route; write -b NAME={path}.")
        taken = {own for other in bundles for own in (other, network_name(other))}
        if taken & {name, network_name(name)}:
            raise UsageError(f"The name {name} clashes with another model's; give each its own as -b NAME=BUNDLE.")
        bundles[name] = path
    return bundles


def _name_and_path(option: str) -> tuple[str | None, Path]:
    """Splits `NAME=BUNDLE`. A folder such as `lr=0.1` stays a path."""
    name, _, path = option.partition("=")
    if path and MODEL_NAME.fullmatch(name) and not Path(option).exists():
        return name, Path(path).expanduser()  # not every shell expands a tilde after the sign
    return None, Path(option)


def _chosen_token(option: str | None) -> str | None:
    token = os.environ.get("DEPLOYKIT_TOKEN") if option is None else option
    if token is None:
        return None
    if not token.strip():  # as from a variable that was never set
        raise UsageError("The token is empty; give one, or leave out --token and unset DEPLOYKIT_TOKEN.")
    return token.strip()

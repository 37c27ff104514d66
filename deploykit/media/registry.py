"""Chooses a front end for the device that the engine is on."""

import logging

from deploykit.bundle.manifest import Manifest
from deploykit.core.limits import Limits
from deploykit.errors import UnavailableError, UsageError, explaining
from deploykit.host.machine import Device
from deploykit.media.cpu import CpuFrontEnd
from deploykit.media.dali import DaliFrontEnd
from deploykit.media.frontend import FrontEnd

log = logging.getLogger(__name__)

FRONT_ENDS: dict[str, type[FrontEnd]] = {"dali": DaliFrontEnd, "cpu": CpuFrontEnd}


def open_frontend(manifest: Manifest, name: str, device: Device, limits: Limits) -> FrontEnd:
    """`auto` is DALI on a GPU. On a CPU our own front end is the faster one."""
    if name == "auto" and device.kind == "cuda":
        try:
            return open_frontend(manifest, "dali", device, limits)
        except UnavailableError as error:
            log.warning("Passed over: %s", error)
    kind = FRONT_ENDS.get("cpu" if name == "auto" else name)
    if kind is None:
        raise UsageError(f"Unknown front end {name!r}: use auto, {', '.join(FRONT_ENDS)}.")
    with explaining(f"The {kind.name} front end cannot run on {device}"):
        kind.require(device)
        return kind(manifest.input, manifest.preprocessing, manifest.sampling, device, limits)

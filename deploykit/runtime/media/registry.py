"""Chooses a front end for the device that the engine is on."""

import logging

from deploykit.common.core.inputs import InputSpec
from deploykit.common.core.limits import Limits
from deploykit.common.core.preprocessing import Preprocessing
from deploykit.common.core.sampling import Sampling
from deploykit.common.host.machine import Device
from deploykit.errors import UnavailableError, UsageError, explaining
from deploykit.runtime.media.cpu import CpuFrontEnd
from deploykit.runtime.media.dali import DaliFrontEnd
from deploykit.runtime.media.frontend import FrontEnd

log = logging.getLogger(__name__)

FRONT_ENDS: dict[str, type[FrontEnd]] = {"dali": DaliFrontEnd, "cpu": CpuFrontEnd}


def open_frontend(
    name: str,
    spec: InputSpec,
    preprocessing: Preprocessing,
    sampling: Sampling,
    device: Device,
    limits: Limits | None = None,
) -> FrontEnd:
    """Starts the front end called `name`, to feed a network on `device`.

    `auto` is DALI on a GPU, if DALI can run there. On a CPU our own front end is the faster one.
    """

    def start(kind: type[FrontEnd]) -> FrontEnd:
        with explaining(f"The {kind.name} front end cannot run on {device}"):
            return kind(spec, preprocessing, sampling, device, limits or Limits())

    if name in FRONT_ENDS:
        return start(FRONT_ENDS[name])
    if name != "auto":
        raise UsageError(f"Unknown front end {name!r}: use auto, {', '.join(FRONT_ENDS)}.")
    if device.kind == "cuda":
        try:
            return start(DaliFrontEnd)
        except UnavailableError as error:
            log.warning("Passed over: %s", error)
    return start(CpuFrontEnd)

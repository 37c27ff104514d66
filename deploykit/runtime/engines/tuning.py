"""The settings that `deploykit bench --tune` found best for a bundle on this machine. They live in the cache."""

import json
import logging
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import PositiveInt, TypeAdapter

from deploykit.common.bundle.reader import Bundle
from deploykit.common.host.cpu import cores
from deploykit.common.host.locations import record_path, store_record
from deploykit.common.host.machine import Device, hardware

log = logging.getLogger(__name__)

_FORMAT = 1


@dataclass(frozen=True)
class Tuning:
    """How a runtime shares out its work."""

    threads: PositiveInt
    """How many CPU threads the runtime uses in all."""
    streams: PositiveInt
    """How many calls run side by side, sharing the threads."""
    batch_size: PositiveInt
    """How many inputs a predictor gives to each call."""


def tuned(bundle: Bundle, device: Device) -> dict[str, Tuning]:
    """Returns the settings by runtime, fastest first, or none if the bundle was never tuned here."""
    path = _path(bundle, device)
    if not path.exists():
        return {}
    try:
        return TypeAdapter(dict[str, Tuning]).validate_json(path.read_bytes(), strict=True)
    except (OSError, ValueError):
        log.warning("The tuning in %s is damaged and not used; run `deploykit bench --tune` again.", path)
        return {}


def store(bundle: Bundle, device: Device, best_first: dict[str, Tuning]) -> Path:
    path = _path(bundle, device)
    store_record(path, json.dumps(best_first, default=asdict))
    return path


def _path(bundle: Bundle, device: Device) -> Path:
    manifest = bundle.manifest
    digests = [manifest.files[graph.file].sha256 for graph in manifest.graphs.values() if graph.format == "onnx"]
    return record_path("tuning", _FORMAT, digests, manifest.input.max_batch, hardware(device), cores())

"""Opens a bundle for a command, and logs which model, runtime and front end will answer."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from deploykit.common.core.limits import Limits

if TYPE_CHECKING:
    from deploykit.common.bundle.reader import Bundle
    from deploykit.predictor import Predictor
    from deploykit.runtime.inference.cascade import Cascade

log = logging.getLogger(__name__)


def open_predictor(
    bundle: Path,
    runtime: str,
    frontend: str,
    device: str,
    precision: str,
    threshold: float | None = None,
    keyframes: bool = False,
) -> "Predictor":
    from deploykit.predictor import Predictor

    predictor = Predictor(
        bundle,
        runtime=runtime,
        frontend=frontend,
        device=device,
        precision=precision,
        threshold=threshold,
        keyframes=keyframes,
    )
    _announce(predictor.model, predictor.precision, predictor.runtime, predictor.device, predictor.frontend, bundle)
    return predictor


def _announce(model: str, precision: str, runtime: str, device: str, frontend: str, bundle: Path) -> None:
    log.info("%s in %s on %s (%s), %s front end, from %s", model, precision, runtime, device, frontend, bundle)


def open_cascade(
    bundle: "Bundle", runtime: str, frontend: str, device: str, precision: str, limits: Limits | None = None
) -> "Cascade":
    """Opens the cascade alone, for the commands that run it on threads of their own."""
    from deploykit.runtime.inference.cascade import Cascade

    cascade = Cascade.open(bundle, runtime, frontend, device, precision, limits or Limits())
    engine, model = cascade.engine, bundle.manifest.model.name
    _announce(model, engine.precision, engine.name, str(engine.device), cascade.frontend.name, bundle.folder)
    return cascade

"""Reads what a model takes from data that is already normalised, so that the user need not say it twice."""

import logging
from typing import Any

from deploykit.common.config.sections import InputSettings
from deploykit.common.core.tensors import normalisation_of
from deploykit.compiler.planning.plan import Plan
from deploykit.compiler.sources.loading import LoadedModel

log = logging.getLogger(__name__)


def with_input_of_tensors(plan: Plan, model: LoadedModel) -> InputSettings:
    """Adds the tensors' size to the plan's input settings, and their mean and deviation if nothing else has any."""
    wanted, data = plan.input, plan.given.data or plan.given.val
    if data is None or model.clip_axes or wanted.transform_ops:
        return wanted
    sample = data.normalised_sample(clips=False)
    if any(image.ndim != 3 for image in sample) or {len(image) for image in sample} not in ({1}, {3}):
        return wanted  # there are no tensors, or opening the data says what is wrong with them

    found: dict[str, Any] = {}
    size = sample[0].shape[1:]
    if not (wanted.input_size or wanted.resize_to) and size != model.settings.get("input_size"):
        found["input_size"] = size
    is_known = wanted.mean or wanted.std or "mean" in model.settings
    if not is_known and (normalisation := normalisation_of(sample)):
        found["mean"], found["std"] = normalisation
    elif not is_known:
        log.warning("The first tensors do not lie on 256 levels from black to white, so they show no mean and std.")
    if found:
        log.info("The tensors show %s.", ", ".join(f"{name} {value}" for name, value in found.items()))
    return wanted.model_copy(update=found)

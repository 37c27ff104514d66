"""Loads the model that `--student` names, as a candidate whose head has learned nothing yet."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from huggingface_hub import ModelCard
from torch import nn

from deploykit.common.config.schema import Recipe
from deploykit.compiler.accelerate.blocks import WHOLE
from deploykit.compiler.accelerate.rewrites import Candidate, cut
from deploykit.compiler.graphs.network import Network
from deploykit.compiler.meaning.prepared import PreparedModel
from deploykit.compiler.sources.loading import LoadedModel, load_model
from deploykit.compiler.sources.timm_models import config_of
from deploykit.errors import UsageError
from deploykit.spelling import flag

log = logging.getLogger(__name__)


def load_student(recipe: Recipe, teacher: PreparedModel) -> Candidate | None:
    """It will see the same part of a photo as the teacher, in its own colours. Raises UsageError if it cannot help."""
    if recipe.student is None:
        return None
    if teacher.task.meaning.locates or teacher.spec.frames:
        raise UsageError(f"{flag('student')} is not for boxes, masks, maps or clips; leave it out.")
    log.info("Loading the student, %s.", recipe.student)
    loaded = load_model(Recipe(model=recipe.student, allow_pickle=recipe.allow_pickle, allow_random_weights=True))
    if loaded.origin.random_weights:
        raise UsageError(
            f"The student {recipe.student} has no pretrained weights here; name another, or a function that builds "
            "it and loads your weights, as file.py:factory."
        )
    if loaded.clip_axes or loaded.detector:
        raise UsageError(f"{flag('student')} must name a classifier of images, or its backbone.")

    own, steps = loaded.settings, teacher.preprocessing
    height, width = own.get("input_size") or (teacher.spec.height, teacher.spec.width)
    resize = round(steps.resize[0] * height / teacher.spec.height), round(steps.resize[1] * width / teacher.spec.width)
    changes: dict[str, object] = {"resize": resize, "inner_size": None}
    if "mean" in own and "std" in own:
        changes |= {key: own.get(key, "rgb") for key in ("mean", "std", "channel_order")}
        changes["border"] = steps.border and (steps.border * 3)[: len(own["mean"])]
    else:
        log.warning("%s does not say how its colours are normalised, so it gets your model's.", recipe.student)
    steps = type(steps).model_validate(steps.model_dump() | changes)
    spec = teacher.spec.model_copy(update={"height": height, "width": width, "channels": len(steps.mean)})
    network = Network(loaded.module, teacher.objective, spec, steps)
    origin = loaded.origin.model_copy(update={"licence": _licence(recipe.student, loaded)})
    model = replace(teacher, network=network, origin=origin, spec=spec, preprocessing=steps, original=None)
    return replace(cut(Candidate.of(model), WHOLE, nn.LazyLinear(teacher.task.meaning.width)), is_student=True)


def _licence(name: str, loaded: LoadedModel) -> str | None:
    """Reads what the file, timm's registry or the model card says."""
    licence = loaded.licence or config_of(loaded.module).get("license")
    if not licence and name.startswith("hf:"):
        repository = name.removeprefix("hf:").partition("@")[0]
        with suppress(OSError, ValueError):
            card = Path(repository, "README.md") if Path(repository).is_dir() else repository
            licence = ModelCard.load(card).data.get("license")
    if not licence:
        log.warning("%s does not state its licence; find it out before you ship the student.", name)
    return str(licence) if licence else None

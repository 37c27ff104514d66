"""Lets `export` take a module that `prepare_qat` made: as a PACT checkpoint that was never written to a file."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from deploykit.api.arguments import recipe_and_objects
from deploykit.common.config.schema import Recipe
from deploykit.common.config.sections import WeightSettings
from deploykit.common.config.traits import Trait, fields_with
from deploykit.common.core.schema import Spec
from deploykit.compiler.planning.given import Given
from deploykit.compiler.planning.training_checkpoints import TrainingCheckpoint
from deploykit.compiler.sources.loading import bare_module
from deploykit.compiler.training.qat_module import QatModule
from deploykit.errors import UsageError

_SETTLED = (
    *fields_with(Trait.QUANTIZER, Recipe),
    *WeightSettings.model_fields,
    *fields_with(Trait.FIXED_BY_QAT, Recipe),
)
_RESIZES = fields_with(Trait.RESIZE, Recipe)


def qat_module_in(model: object) -> QatModule | None:
    """Returns the module if `prepare_qat` made it, also from inside DDP or torch.compile."""
    if not isinstance(model, nn.Module):
        return None
    module = bare_module(model)
    if isinstance(module, QatModule):
        return module
    for name, part in module.named_modules():
        if isinstance(part, QatModule):
            raise UsageError(f"Only the part {name!r} of this module came from prepare_qat; give that part alone.")
    return None


def recipe_and_objects_of_qat(module: QatModule, keywords: Mapping[str, Any]) -> tuple[Recipe, Given]:
    """Lays the keywords of `export` over those of `prepare_qat`."""
    header, before = module.origin.header, module.origin.given
    asked, given = recipe_and_objects({**keywords, "model": None})
    changes = _changes(header.recipe, asked)
    for name in _SETTLED:
        settled = getattr(header.recipe, name)
        if changes.get(name, settled) != settled:
            raise UsageError(f"The module was prepared with {name}={settled!r}; give any other to prepare_qat.")
    if changes.keys() & _RESIZES:
        changes = dict.fromkeys(_RESIZES) | changes
    given = replace(
        given,
        model=before.model,
        transform=given.transform if "transform" in changes else given.transform or before.transform,
        data=given.data if "data" in changes else before.data,
        val=given.val if "val" in changes else before.val,
        trained=TrainingCheckpoint(header, module.trained_state(), progress=None),
    )
    return header.recipe.model_copy(update=changes), given


def _changes(before: Spec, asked: Spec) -> dict[str, Any]:
    """Returns the fields that were given in `asked`. A section, such as `gate`, keeps its other fields of `before`."""
    changes = {}
    for name in asked.model_fields_set:
        old, new = getattr(before, name), getattr(asked, name)
        if isinstance(old, Spec):
            new = old.model_copy(update=_changes(old, new))
        changes[name] = new
    return changes

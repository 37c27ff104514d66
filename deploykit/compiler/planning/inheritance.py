"""Lets a recipe follow a checkpoint that `deploykit train` wrote, so that nothing is typed twice."""

from deploykit.common.config.schema import Recipe
from deploykit.common.config.traits import Trait, fields_with
from deploykit.compiler.planning.training_checkpoints import TrainingCheckpoint, read_training_checkpoint
from deploykit.compiler.sources.loading import is_factory
from deploykit.errors import UsageError
from deploykit.spelling import flag

_QUANTIZER = fields_with(Trait.QUANTIZER, Recipe)
_FILTERS = fields_with(Trait.FILTER, Recipe)


def own_checkpoint(recipe: Recipe) -> TrainingCheckpoint | None:
    """Reads the recipe's last checkpoint, if deploykit wrote it."""
    if not recipe.checkpoint:
        return None
    return read_training_checkpoint(recipe.checkpoint[-1], recipe.allow_pickle)


def inherit_settings(recipe: Recipe, trained: TrainingCheckpoint, has_module: bool = False) -> Recipe:
    """Fills in what the recipe leaves open from the run that wrote its last checkpoint.

    A PACT checkpoint holds the student only. The recipe then loads the float weights that the student started from:
    the checkpoints given before it, or else those that its run loaded.
    """
    name, theirs = recipe.checkpoint[-1], trained.header.recipe
    given = recipe.model_fields_set
    if is_factory(theirs.model) and not has_module and "model" not in given:  # a file must not choose code to run
        raise UsageError(f"{name} was trained from {theirs.model}; name that model, or pass its {flag('recipe')}.")
    if trained.header.module and not has_module and "model" not in given:
        raise UsageError(
            f"{name} was trained from a {trained.header.module} that was given in Python; give that module again, "
            "or name a function that builds it, as file.py:factory."
        )
    update = {key: getattr(theirs, key) for key in fields_with(Trait.INHERITED, Recipe) if key not in given}
    if update.get("score") == "softmax":  # the default, which must not look like a demand for a second softmax
        del update["score"]
    update["sampling"] = recipe.sampling.over(theirs.sampling)

    if not trained.is_pact:
        # The filters of the recipe that it was trained with were for the weights that it started from.
        spent = [key for key in _FILTERS if getattr(recipe, key) == getattr(theirs, key)]
        return recipe.model_copy(update=update | {key: Recipe.model_fields[key].default for key in spent})

    for key in _QUANTIZER:
        if key in given and getattr(recipe, key) != getattr(theirs, key):
            raise UsageError(f"{name} was trained with {key}: {getattr(theirs, key)}, so it cannot take another.")
    update |= {key: getattr(theirs, key) for key in (*_QUANTIZER, *_FILTERS, "pretrained")}
    update["checkpoint"] = recipe.checkpoint[:-1] or theirs.checkpoint
    return recipe.model_copy(update=update)

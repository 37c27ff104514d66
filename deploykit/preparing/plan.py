"""Lets a recipe follow a checkpoint that `deploykit train` wrote, so that nothing is typed twice."""

from deploykit.config.schema import Recipe
from deploykit.errors import UsageError
from deploykit.models.loading import is_factory
from deploykit.preparing.training_checkpoints import TrainingCheckpoint, read_training_checkpoint

_NETWORK = ("model", "model_args", "num_classes", "layout", "clip_axes", "score")
_QUANTIZATION = ("quant", "target", "bits", "weight_bits", "activation_bits", "keep_ends", "layer_bits", "keep_float")
_FILTERS = ("checkpoint_key", "ema", "rename", "ignore", "drop_mismatched")


def following_checkpoint(
    recipe: Recipe, continue_pact: bool, has_module: bool = False
) -> tuple[Recipe, TrainingCheckpoint | None]:
    """If the last checkpoint is one of ours, returns it, and the recipe with what it leaves open filled in.

    A PACT checkpoint holds the student only. The recipe then loads the float weights that the student started from:
    the checkpoints given before it, or else those that its run loaded.
    """
    saved = read_training_checkpoint(recipe.checkpoint[-1], recipe.allow_pickle) if recipe.checkpoint else None
    if saved is None:
        return recipe, None
    name, theirs = recipe.checkpoint[-1], saved.header.recipe
    # A checkpoint must not choose code to run.
    if is_factory(theirs.model) and not has_module and "model" not in recipe.model_fields_set:
        raise UsageError(f"{name} was trained from {theirs.model}; name that model, or pass its --recipe.")
    update = {key: getattr(theirs, key) for key in _NETWORK if key not in recipe.model_fields_set}
    update["sampling"] = recipe.sampling.over(theirs.sampling)
    if saved.header.table is None:
        # The filters of the recipe that it was trained with were for the weights that it started from.
        spent = [key for key in _FILTERS if getattr(recipe, key) == getattr(theirs, key)]
        update |= {key: Recipe.model_fields[key].default for key in spent}
        return recipe.model_copy(update=update), saved
    if not continue_pact:
        raise UsageError(f"{name} is the result of PACT; export it, or go on with its run by --resume.")
    for key in _QUANTIZATION:
        if key in recipe.model_fields_set and getattr(recipe, key) != getattr(theirs, key):
            raise UsageError(f"{name} was trained with {key}: {getattr(theirs, key)}, so it cannot take another.")
    update |= {key: getattr(theirs, key) for key in (*_QUANTIZATION, *_FILTERS, "pretrained")}
    return recipe.model_copy(update=update | {"checkpoint": recipe.checkpoint[:-1] or theirs.checkpoint}), saved

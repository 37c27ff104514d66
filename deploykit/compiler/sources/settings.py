"""Settles the input and the preprocessing: the model's own, overridden by the transform and the recipe."""

import logging
from typing import Any

from PIL import Image
from pydantic import ValidationError

from deploykit.common.config.sections import InputSettings
from deploykit.common.config.traits import Trait, fields_with
from deploykit.common.config.transform_ops import settings_of
from deploykit.common.core.inputs import InputSpec
from deploykit.common.core.preprocessing import Preprocessing
from deploykit.common.core.tensors import normalisation_of
from deploykit.common.datasets.python_data import PythonData
from deploykit.compiler.sources.detectors import followed_by_inner
from deploykit.compiler.sources.loading import LoadedModel
from deploykit.compiler.sources.pipeline_settings import settings_of_pipeline
from deploykit.compiler.sources.source import Transform
from deploykit.errors import UsageError
from deploykit.spelling import flag, override

log = logging.getLogger(__name__)

_IMAGES_THAT_FILL_A_GPU = 128
_LARGE_IMAGES_IN_A_BATCH = 8
_NOT_NORMALISED = {"mean": (0.0,) * 3, "std": (1.0,) * 3}


def resolve_input(
    wanted: InputSettings, model: LoadedModel, transform: Transform | None = None
) -> tuple[InputSpec, Preprocessing]:
    """Runs `stated_input` and then `settle_input`, for a model that is known to give no boxes or masks."""
    return settle_input(stated_input(wanted, model, transform), wanted, model)


def stated_input(wanted: InputSettings, model: LoadedModel, transform: Transform | None) -> dict[str, Any]:
    """Gathers all that is said about the input: fields of `Preprocessing`, and `input_size`.

    What can be read from the user's `transform` overrides the model's own settings, and the recipe overrides both.
    With a transform, a torchvision detector then normalises and resizes once more, as its own `forward` does.

    Raises:
        UsageError: Nothing gives the size, mean or deviation, the settings conflict, or the transform is random.
    """
    _refuse_two_resizes(wanted)
    own = model.settings
    inner = None if transform is None else model.inner_transform
    if wanted.transform_ops:
        own = settings_of(wanted.transform_ops)
    elif transform is not None:
        own = own | (_NOT_NORMALISED if inner else {}) | settings_of_pipeline(transform, wanted, model)
    if random := [operator.name for operator in wanted.transform_ops if operator.name.startswith("Rand")]:
        log.info("Predictions are not random, so they leave out %s.", " and ".join(random))
    settings = {"alpha": "drop"} | own | _overrides(wanted, own)  # as ImageFolder and timm open a photo
    _refuse_to_guess(settings, source="transform_ops" if wanted.transform_ops else model.origin.name)
    if wanted.letterbox:
        settings["resize"] = settings["input_size"]
        if not (own.get("border") and own.get("keep_ratio", True)):  # a known one keeps its colour, place and rounding
            settings |= _usual_letterbox(wanted, antialias=bool(settings.get("antialias", True)))
    for key in ("pad_colour", "pad_at"):
        if getattr(wanted, key) and not settings.get("border"):
            raise UsageError(f"{flag(key)} is given, but nothing is padded; add {flag('letterbox', True)}.")
    if wanted.pad_colour:
        mode = "L" if len(settings["mean"]) == 1 else "RGB"
        settings["border"] = tuple(Image.new("RGB", (1, 1), wanted.pad_colour).convert(mode).tobytes())
    if inner:
        settings = followed_by_inner(settings, inner)
        log.info("The detector then normalises and resizes as its own `transform` says, and so does the bundle.")
    return settings


def settle_input(
    stated: dict[str, Any], wanted: InputSettings, model: LoadedModel, for_gpu: bool = False, locates: bool = False
) -> tuple[InputSpec, Preprocessing]:
    """Fills in what `stated_input` left open. A model that `locates` things should see the whole image."""
    settings = dict(stated)
    height, width = settings.pop("input_size")
    if settings.get("border"):  # a letterbox of a model that takes any size
        settings.setdefault("resize", (height, width))
    if wanted.tile and "resize" not in settings:  # only an image that fits in a tile is resized at all
        settings = {"resize": (height, width), "keep_ratio": False, "interpolation": "bilinear"} | settings
    settings = _with_default_resizing(settings, height, width, locates)
    if settings.get("border") and len(settings["border"]) != len(settings["mean"]):  # the recipe has made it grey
        settings["border"] = settings["border"][:1] * len(settings["mean"])
    preprocessing = _validated(settings, model.origin.name)
    if not preprocessing.border and (preprocessing.resize[0] < height or preprocessing.resize[1] < width):
        size = flag("resize_to" if wanted.resize_to else "resize")
        raise UsageError(f"A {height}x{width} crop does not fit in a resize to {preprocessing.resize}; raise {size}.")
    channels: Any = len(preprocessing.mean)
    frames = model.sampling.frames if model.clip_axes else None
    if locates or (for_gpu and not frames):
        wanted = wanted.with_defaults(max_batch=_LARGE_IMAGES_IN_A_BATCH if locates else _IMAGES_THAT_FILL_A_GPU)
    spec = InputSpec(
        height=height, width=width, channels=channels, frames=frames, layout=wanted.layout, max_batch=wanted.max_batch
    )
    return spec, preprocessing


def _refuse_two_resizes(wanted: InputSettings) -> None:
    given = [key for key in fields_with(Trait.RESIZE, InputSettings) if getattr(wanted, key)]
    if len(given) > 1:
        flags = " and ".join(map(flag, given))
        clearing = override(f"{given[0]}=null")
        raise UsageError(f"{flags} are different resizes; give one, and clear a recipe's with {clearing}.")


def _usual_letterbox(wanted: InputSettings, antialias: bool) -> dict[str, Any]:
    """Returns a black letterbox that rounds as the libraries do that have one of its kind."""
    if wanted.pad_at == "corner":  # YOLOX and EfficientDet
        size_rounding = "floor_by_scale"
    elif antialias:  # Pillow
        size_rounding = "nearest_by_ratio"
    else:  # Ultralytics and albumentations, which resize with OpenCV
        size_rounding = "nearest_by_scale"
    return {
        "keep_ratio": True,
        "border": (0, 0, 0),
        "pad_at": wanted.pad_at or "centre",
        "size_rounding": wanted.size_rounding or size_rounding,
        "border_rounding": "nearest" if antialias else "floor",
    }


def _refuse_to_guess(settings: dict[str, Any], source: str) -> None:
    needed = {"input_size": "H W", "mean": "R G B", "std": "R G B"}
    missing = [flag(key, like=values) for key, values in needed.items() if key not in settings]
    if missing:
        raise UsageError(
            f"{source} does not say how its input is prepared, and a guess would cost accuracy; "
            f"give {', '.join(missing)} as in training, for levels from 0 to 1. Add {flag('interpolation')} and "
            f"{flag('resize')}, {flag('resize_to', like='H W')} or {flag('letterbox', True)} if it resized, and "
            f"{override('channel_order=bgr')} if it was fed by OpenCV. Or give a torchvision or albumentations "
            f"pipeline as {flag('transform')}. A recipe takes these as fields."
        )


def _with_default_resizing(settings: dict[str, Any], height: int, width: int, locates: bool) -> dict[str, Any]:
    """Fills in `resize` and `interpolation` where they are unknown, and warns that it did."""
    unknown = [key for key in ("resize", "interpolation") if key not in settings]
    if not unknown:
        return settings
    settings = {"resize": (height, width), "interpolation": "bilinear"} | settings
    remedy = " and ".join(map(flag, unknown))
    if locates and "resize" in unknown:
        settings["keep_ratio"] = False
        how, remedy = f"stretched to {height}x{width}", flag("letterbox", True)
    elif settings.get("border") or not settings.get("keep_ratio", True):
        how = "resized with the bilinear filter"
    else:
        how = "resized to cover {}x{} ({}) and centre-cropped".format(*settings["resize"], settings["interpolation"])
    log.warning("Images will be %s; if training did otherwise, give %s.", how, remedy)
    return settings


def _validated(settings: dict[str, Any], model_name: str) -> Preprocessing:
    try:
        preprocessing = Preprocessing(**settings)
    except ValidationError as error:
        problem = error.errors()[0]
        what = " ".join([*map(str, problem["loc"]), problem["msg"].removeprefix("Value error, ")])
        raise UsageError(f"The preprocessing of {model_name} cannot be used: {what}.") from error
    if len(preprocessing.mean) not in (1, 3):
        raise UsageError(f"mean has {len(preprocessing.mean)} values; give three for colour or one for grey.")
    return preprocessing


def _overrides(wanted: InputSettings, own: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings that the recipe puts in place of the model's `own`."""
    given = wanted.model_dump(include={"input_size", *Preprocessing.model_fields}, exclude_none=True)
    if "inner_size" in own and (wanted.input_size or wanted.resize_to) not in (None, own["input_size"]):
        given["inner_size"] = None  # that of a training run was for its own size
    if wanted.letterbox is False:
        given["border"] = None
    if wanted.resize_to:
        given.setdefault("input_size", wanted.resize_to)
    if isinstance(wanted.resize, int):
        given |= {"resize": (wanted.resize, wanted.resize), "keep_ratio": True}
    elif stretch := wanted.resize_to or wanted.resize:
        given |= {"resize": stretch, "keep_ratio": False, "border": None}
    elif wanted.input_size and "resize" in own and "input_size" in own:
        # The crop keeps the share of the image that the model was evaluated with.
        sides = zip(wanted.input_size, own["resize"], own["input_size"], strict=True)
        given["resize"] = tuple(new * resized // cropped for new, resized, cropped in sides)
    return given


def with_input_of_tensors(wanted: InputSettings, data: PythonData | None, model: LoadedModel) -> InputSettings:
    """Reads the size from data that is already normalised, and the mean and deviation if nothing else gives them."""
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

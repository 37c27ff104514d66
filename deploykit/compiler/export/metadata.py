"""What an ONNX graph says of itself, so that a program needs no other file of the bundle to run it."""

import json

from deploykit.common.core.preprocessing import Preprocessing
from deploykit.compiler.meaning.prepared import PreparedModel

METADATA_VERSION = 1


def metadata_of(model: PreparedModel) -> dict[str, str]:
    """Each value is JSON. The threshold is left out, because `eval --save` changes it in the manifest alone."""
    meaning = model.task.meaning
    values = {
        "format_version": METADATA_VERSION,
        "model": model.origin.name,
        "task": model.task.name,
        "score": meaning.score,
        "inside": meaning.final_activation,
        "background": meaning.background,
        "nms": meaning.nms,
        "labels": model.classes.labels,
        "input": model.spec.model_dump(mode="json"),
        "preprocessing": _as_fed(model).model_dump(mode="json"),
        "sampling": model.sampling.model_dump(mode="json"),
    }
    return {f"deploykit.{key}": json.dumps(value) for key, value in values.items()}


def _as_fed(model: PreparedModel) -> Preprocessing:
    """A graph of pixels takes RGB and swaps the channels itself, whatever order the network was trained on."""
    steps = model.preprocessing
    if model.spec.layout != "uint8_nhwc" or steps.channel_order == "rgb":
        return steps
    return steps.model_copy(update={"channel_order": "rgb", "mean": steps.mean[::-1], "std": steps.std[::-1]})

"""Brings the manifest of an older bundle to the newest shape as it is read. The files on disk are never changed."""

import logging
from math import prod
from typing import Any

from deploykit.common.core.outputs import LOGITS

log = logging.getLogger(__name__)

RawManifest = dict[str, Any]

# In format 1, a graph's name said what it was.
_FORMAT_OF_GRAPH = {"float": "onnx", "cpu": "onnx", "gpu": "onnx", "torchscript": "torchscript", "program": "program"}
_AGREEMENT_OF_FORMAT_2 = 0.9  # its default, which no user chose
_TARGET_OF_STAGE = {"float -> simulation for the CPU": "cpu", "float -> simulation for the GPU": "gpu"}
_FAR_FROM_FLOAT = 0.26  # the relative error from which an export without data now fails


def migrated(raw: RawManifest) -> RawManifest:
    """Migrates a manifest. Raises KeyError, TypeError or AttributeError if it is not of the format that it claims."""
    if raw["format_version"] == 1:
        raw = _from_format_1(raw)
    if raw["format_version"] <= 2:
        raw = _from_format_2(raw)
    return raw


def _from_format_1(raw: RawManifest) -> RawManifest:
    """Migrates format 1, which held one classifier, and whose float graph was the reference."""
    graphs = {}
    for name, graph in raw["graphs"].items():
        grid = name if graph["precision"] == "int8" else None
        graphs[name] = graph | {"format": _FORMAT_OF_GRAPH[name], "grid": grid}
    return raw | {
        "created": None,
        "task": "classification",
        "outputs": [{"name": LOGITS, "shape": [len(raw["classes"]["labels"])]}],
        "reference": "float",
        "graphs": graphs,
        "accuracy": _accuracy_of_format_2(raw.get("accuracy")),
    }


def _accuracy_of_format_2(accuracy: dict[str, Any] | None) -> dict[str, Any] | None:
    """Migrates the accuracy of format 1, which had two metrics, and one gate that meant nothing for float32."""
    if accuracy is None:
        return None
    accuracy = accuracy | {"gates": [] if accuracy["precision"] == "float32" else [accuracy["gate"]]}
    if accuracy.get("top1") is None:
        return accuracy
    return accuracy | {
        "metrics": {"top1": accuracy["top1"], "top5": accuracy["top5"]},
        "float_metrics": {"top1": accuracy["float_top1"], "top5": accuracy["float_top5"]},
    }


def _from_format_2(raw: RawManifest) -> RawManifest:
    """Migrates format 2, which told the kind of an estimate by its words, and always stored a minimum agreement."""
    raw = raw | {"width": prod(raw["outputs"][0]["shape"]) // prod(raw.get("places", ()))}
    if accuracy := raw.get("accuracy"):
        gates = [_estimate_of_format_3(each) for each in accuracy["gates"]]
        raw["accuracy"] = accuracy | {"gate": _estimate_of_format_3(accuracy["gate"]), "gates": gates}
        if (top1 := accuracy.get("float_top1")) is not None and raw["task"] == "classification":
            raw["accuracy"]["levels"] = {"top-1": (accuracy["count"], accuracy["count"], top1 * accuracy["count"])}
    if raw.get("gate", {}).get("agreement") == _AGREEMENT_OF_FORMAT_2:
        raw["gate"] = raw["gate"] | {"agreement": None}
    return raw | {"precisions": dict.fromkeys(_doubtful_targets(raw), ("float32",))}


def _doubtful_targets(raw: RawManifest) -> list[str]:
    """Lists the targets whose int8 graph is far from float and was never gated, since format 2 shipped those."""
    errors = {_TARGET_OF_STAGE.get(check["stage"]): check["error"] or 0 for check in raw.get("checks", ())}
    gated = errors.get(raw["quantization"]["target"], 0) if raw.get("accuracy") else 0
    doubtful = [target for target in ("cpu", "gpu") if errors.get(target, 0) > max(_FAR_FROM_FLOAT, 1.25 * gated)]
    for target in doubtful:
        log.warning(
            "This bundle's int8 graph for the %s is far from float, and its accuracy was never measured. "
            "So float answers there, if the bundle holds it; export the model again.",
            target.upper(),
        )
    return doubtful


def _estimate_of_format_3(estimate: dict[str, Any]) -> dict[str, Any]:
    measure = estimate["measure"]
    if measure.endswith(" kept"):
        return estimate | {"kind": "kept", "metric": measure.removesuffix(" kept")}
    return estimate | {"kind": "cosine" if measure == "cosine" else "agreement"}

"""The accuracy gate: the compiled engine against the float graph, on the same files."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from deploykit.bundle.manifest import Accuracy, Gate, Thresholds
from deploykit.bundle.reader import Bundle
from deploykit.checks.evaluation import Ranking, rank, score
from deploykit.datasets.dataset import Dataset
from deploykit.errors import DeploykitError
from deploykit.predictor import Predictor

_DRAWS = 20_000


@dataclass(frozen=True)
class Measured:
    accuracy: Accuracy
    rankings: Sequence[Ranking]
    float_rankings: Sequence[Ranking]


def measure(bundle: Bundle, data: Dataset, device: str, float_rankings: Sequence[Ranking] | None = None) -> Measured:
    """With the engine that `predict` would choose. `float_rankings` of an earlier call spare the float pass."""
    with Predictor(bundle.folder, device=device) as predictor:
        rankings = rank(predictor, data)
    if predictor.precision == "float32":
        float_rankings = rankings
    elif float_rankings is None:
        with Predictor(bundle.folder, device=device, precision="float32") as float_predictor:
            float_rankings = rank(float_predictor, data)
    # An input that only the engine fails on, by an output that is not finite, counts against it.
    same = [ours[:1] == theirs[:1] for ours, theirs in zip(rankings, float_rankings, strict=True) if theirs]
    if not same:
        raise DeploykitError(f"None of the {len(data)} inputs of {data.path} gave an answer.")
    fields = {"count": len(data), "runtime": predictor.runtime, "precision": predictor.precision}
    fields |= {"top1_agreement": sum(same) / len(same), "failed": len(data) - len(same)}
    gate = agreement_gate(same, bundle.manifest.gate)
    if (labels := data.labels) is not None:
        ours, theirs = score(rankings, labels), score(float_rankings, labels)
        fields |= {"top1": ours.top1, "top5": ours.top5, "float_top1": theirs.top1, "float_top5": theirs.top5}
        if theirs.top1:
            right = [
                [(label,) == own[:1] for own, label in zip(each, labels, strict=True)]
                for each in (rankings, float_rankings)
            ]
            gate = kept_gate(right[0], right[1], bundle.manifest.gate)
    return Measured(Accuracy.model_validate(fields | {"gate": gate}), rankings, float_rankings)


def kept_gate(right: Sequence[bool], float_right: Sequence[bool], wanted: Thresholds) -> Gate:
    """Paired: what decides is the inputs that only one of the two gets right.

    The interval is that of Jeffreys' prior on the three counts, which keeps its width when a count is zero.
    """
    pairs = list(zip(right, float_right, strict=True))
    counts = [pairs.count(pair) for pair in ((True, True), (True, False), (False, True))]
    both, gained, lost = np.random.default_rng(0).dirichlet(np.add(counts, 0.5), _DRAWS).T
    low, high = np.quantile((both + gained) / (both + lost), (0.025, 0.975))
    value = sum(right) / sum(float_right)
    return Gate(measure="top-1 kept", value=value, interval=(min(low, value), max(high, value)), wanted=wanted.kept)


def agreement_gate(same: Sequence[bool], wanted: Thresholds) -> Gate:
    draws = np.random.default_rng(0).beta(sum(same) + 0.5, len(same) - sum(same) + 0.5, _DRAWS)
    (low, high), value = np.quantile(draws, (0.025, 0.975)), sum(same) / len(same)
    return Gate(measure="agreement", value=value, interval=(min(low, value), max(high, value)), wanted=wanted.agreement)

"""`--accelerate` on each kind of answer, by the real clock. The network is far larger than its task needs."""

import numpy as np
import pytest
import torch
from torch import nn

import deploykit
from deploykit.common.bundle.reader import Bundle
from deploykit.runtime.bench import cascade_timing
from tests.support import Block, leaves, settled
from tests.tints import FLAGS

COLOURS = ["red", "green", "blue"]


def coloured(count, start):
    """Returns images, and for each whether it has much of each colour."""
    has_colour = np.random.default_rng(start).integers(0, 2, (count, 3), np.uint8)
    return leaves(count, start) // 4 + 150 * has_colour[:, None, None], has_colour


class Wasteful(nn.Module):
    """Reads each colour's mean. Its blocks cost much, and add almost nothing."""

    def __init__(self, outputs):
        super().__init__()
        self.outputs = outputs
        self.blocks = settled(nn.Sequential(nn.Conv2d(3, 128, 3, 1, 1), *(Block(128, 128, 1) for _ in range(2))))

    def forward(self, images):
        return (4 * images.mean((2, 3)) + 0.001 * self.blocks(images).mean((2, 3))[:, :3])[:, : self.outputs]


@pytest.mark.parametrize(
    ("task", "labels"), [("binary", ["other", "red"]), ("multilabel", COLOURS), ("regression", COLOURS)]
)
def test_the_search_finds_a_cheaper_variant_that_gives_the_models_answers(task, labels, tmp_path, monkeypatch):
    monkeypatch.setattr(cascade_timing, "_SECONDS_A_TURN", 0.1)
    torch.manual_seed(0)
    module = Wasteful(1 if task == "binary" else 3)
    flags = FLAGS | {
        "task": task,
        "labels": labels,
        "keep": 0.95,
        "search_minutes": 0.2,
        "set": ["calibration.images=8"],
    }
    bundle = deploykit.export(module, **flags, data=coloured(40, 0)[0], val=coloured(160, 100)[0], out=tmp_path / "b")

    report, manifest = (bundle / "report.html").read_text(), Bundle.open(bundle).manifest
    assert "a new head after" in report
    if reason := manifest.acceleration.reason_for_none:  # only a clock can say so
        assert "times as fast" in reason
    pixels, has_colour = coloured(20, 500)
    if task == "binary":
        labelled = (pixels, has_colour[:, 0].astype(int))
        picked = deploykit.evaluate(bundle, labelled, min_recall=0.9)
        assert picked.variants == deploykit.evaluate(bundle, labelled, threshold=picked.threshold).variants
    with deploykit.Predictor(bundle) as predictor:
        results = list(predictor.predict_many(list(pixels)))
    for result, truth in zip(results, has_colour, strict=True):
        values = dict(enumerate(result.values or ())) or {each.index: each.score - 0.5 for each in result.predictions}
        found = [values[1]] if task == "binary" else [values[index] for index in range(3)]
        assert [value > 0 for value in found] == truth[: len(found)].astype(bool).tolist()

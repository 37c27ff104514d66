"""Condensed outputs give exactly the results of the whole ones, or ask for those."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch.nn import functional

import deploykit
from deploykit.common.bundle.probes import Probes
from deploykit.common.bundle.reader import Bundle
from deploykit.common.core.classes import Classes
from deploykit.common.core.geometry import Framing
from deploykit.common.core.inputs import InputSpec
from deploykit.common.core.outputs import Meaning
from deploykit.common.host.libraries import import_onnxruntime
from deploykit.common.host.machine import CPU
from deploykit.common.tasks.condensed import condensed_answers
from deploykit.common.tasks.registry import make_task
from deploykit.compiler.graphs.condensed import append_condensed
from deploykit.compiler.objectives.condensing import Condensing
from deploykit.runtime.engines.onnxruntime import OnnxRuntime
from deploykit.runtime.engines.parity import Stage, replay
from deploykit.runtime.inference.rows import row_answers
from tests.support import PREPROCESSING

SPEC = InputSpec(height=200, width=260)
SEGMENTER = Meaning("segmentation", 5, locations=(200, 260))
DETECTOR = Meaning("detection", 4, locations=(3000,), background="first", nms=0.5)


def task_of(meaning):
    return make_task(Classes(labels=tuple(map(str, range(meaning.class_count)))), meaning)


def condensed(meaning, whole):
    condensing = Condensing(meaning)
    outputs = condensing(*map(torch.tensor, whole.values()))
    assert [each.shape[1:] for each in outputs] == [spec.shape for spec in condensing.outputs]
    return {spec.name: each.numpy() for spec, each in zip(condensing.outputs, outputs, strict=True)}


def shown(task, answer, source=(333, 517), steps=None):
    return task.show([task.merge([answer], [Framing(source, SPEC, steps)])], topk=5)[0]


def regions(cells=4):
    """Float16 logits, which often tie."""
    coarse = 4 * torch.randn(3, 5, cells, cells, generator=torch.Generator().manual_seed(0))
    return {"logits": functional.interpolate(coarse, (200, 260), mode="bicubic").half().float().numpy()}


def candidates(meaning):
    random = np.random.default_rng(0)
    logits = random.normal(-5, 2, (3, 3000, 4)).round(0)  # as coarse as int8's, so that many scores tie
    if meaning.background != "none":
        logits[..., 0 if meaning.background == "first" else -1] = 0
    corners = random.uniform(0, 0.7, (3, 3000, 2))
    values = 1 / (1 + np.exp(-logits)) if meaning.score == "none" else logits
    return {"logits": values.astype("f4"), "boxes": np.concatenate([corners, corners + 0.3], 2).astype("f4")}


@pytest.mark.parametrize("source", [(200, 260), (333, 517), (90, 70), (1500, 4000)])
@pytest.mark.parametrize("fit", [{"keep_ratio": False}, {}, {"border": (0, 0, 0)}])
def test_masks_are_the_same_in_every_pixel(source, fit):
    task, whole = task_of(SEGMENTER), regions()
    steps = PREPROCESSING.model_copy(update={"resize": (200, 260), **fit})
    for ours, theirs in zip(condensed_answers(task, condensed(SEGMENTER, whole)), task.answers(whole), strict=True):
        assert np.array_equal(shown(task, ours, source, steps).mask, shown(task, theirs, source, steps).mask)


def test_a_mask_of_one_class_has_no_border():
    task, whole = task_of(SEGMENTER), regions(cells=1)
    for ours, logits in zip(condensed_answers(task, condensed(SEGMENTER, whole)), whole["logits"], strict=True):
        assert (shown(task, ours, (200, 260)).mask == logits[:, 0, 0].argmax()).all()


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"background": "last", "nms": None},
        {"background": "none", "score": "sigmoid"},
        {"background": "none", "score": "none", "final_activation": "sigmoid", "best_class_only": True},
    ],
)
def test_boxes_are_the_same(changes):
    meaning = replace(DETECTOR, threshold=0.3, **changes)
    task, whole = task_of(meaning), candidates(meaning)
    for ours, theirs in zip(condensed_answers(task, condensed(meaning, whole)), task.answers(whole), strict=True):
        assert len(shown(task, theirs).predictions) > 20
        assert shown(task, ours) == shown(task, theirs)


def test_a_low_threshold_asks_for_the_whole_outputs():
    task = task_of(replace(DETECTOR, threshold=0.02))
    assert condensed_answers(task, condensed(DETECTOR, candidates(DETECTOR))) == [None] * 3


def test_only_a_row_with_long_borders_or_an_output_that_is_not_finite_runs_again():
    task, logits, calls = task_of(SEGMENTER), regions()["logits"], []
    logits[0], logits[2, 3, 9, 9] = regions(cells=60)["logits"][0], -np.inf

    def run(rows, **options):
        calls.append(rows.tolist())
        return condensed(SEGMENTER, {"logits": logits[rows]}) if options else {"logits": logits[rows]}

    rows = row_answers(task, SimpleNamespace(run=run), np.arange(3), condenses=True)
    busy, calm, broken = (row.answer for row in rows)
    assert (calls, broken) == ([[0, 1, 2], [0, 2]], None)
    assert np.array_equal([task.merge([busy]), task.merge([calm])], logits[:2].argmax(axis=1))


def test_small_outputs_are_left_as_they_are():
    small = [replace(DETECTOR, locations=(300,)), replace(SEGMENTER, width=2), replace(SEGMENTER, locations=(64, 64))]
    assert not any(Condensing(meaning).outputs for meaning in [*small, Meaning("classification", 5000)])


def test_onnx_gives_a_detector_the_same_boxes():
    task, whole = task_of(DETECTOR), candidates(DETECTOR)
    given = [ir.val(f"given_{name}", ir.DataType.FLOAT, ["batch", 3000, 4]) for name in whole]
    outputs = [ir.val(name, ir.DataType.FLOAT, ["batch", 3000, 4]) for name in whole]
    nodes = [ir.node("Identity", [taken], outputs=[output]) for taken, output in zip(given, outputs, strict=True)]
    model = ir.Model(ir.Graph(given, outputs, nodes=nodes, opset_imports={"": 23}, name="a"), ir_version=10)
    append_condensed(model, Condensing(DETECTOR))
    session = import_onnxruntime().InferenceSession(
        ir.to_proto(model).SerializeToString(), None, ["CPUExecutionProvider"]
    )
    names = [each.name for each in session.get_outputs()[2:]]
    small = dict(zip(names, session.run(names, {f"given_{name}": whole[name] for name in whole}), strict=True))
    for ours, theirs in zip(condensed_answers(task, small), task.answers(whole), strict=True):
        assert shown(task, ours) == shown(task, theirs)


def test_the_self_check_fails_an_engine_whose_condensed_outputs_are_wrong(gpu_segmenter):
    bundle = Bundle.open(gpu_segmenter)
    engine, task = OnnxRuntime(bundle.graph("gpu"), CPU), bundle.manifest.make_task()
    probes, stage, right = [Probes.of(bundle)], Stage("float engine", "a"), engine._infer_condensed
    assert replay(task, probes, engine, stage).verdict == "pass"
    engine._infer_condensed = lambda batch: [(each + 1) % 3 if each.ndim == 3 else each for each in right(batch)]
    assert "its condensed outputs give other results" in replay(task, probes, engine, stage).note


def test_a_packed_bundle_keeps_its_condensed_outputs_in_an_older_opset(gpu_segmenter, tmp_path):
    deploykit.pack(gpu_segmenter, out=tmp_path / "packed", opset=13)
    bundle = Bundle.open(tmp_path / "packed")
    outputs = OnnxRuntime(bundle.graph("gpu"), CPU).run(Probes.of(bundle).pixels, condensed=True)
    assert outputs["winners"].shape[1:] == (144, 160)

"""Which inputs give the verdict, and with which labels."""

import shutil

import numpy as np
import pytest
from PIL import Image

import deploykit
from deploykit.common.bundle.reader import Bundle
from deploykit.common.config.recipes import build_recipe
from deploykit.compiler.export.inputs import open_inputs
from deploykit.compiler.meaning.prepared import prepare_model
from deploykit.compiler.planning.plan import Given, plan_export
from tests import shapes
from tests.support import LABELS, leaves, tiny_model


def inputs_of(model, **flags):
    plan = plan_export(build_recipe(flags={"quant": "ptq"} | flags), Given(model=model))
    return open_inputs(plan, prepare_model(plan))


@pytest.fixture
def folders(tmp_path):
    for number, pixels in enumerate(leaves(60)):
        (folder := tmp_path / "data" / LABELS[number % 10]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    return tmp_path / "data"


@pytest.mark.parametrize(
    ("count", "quant", "gated"), [(1000, "ptq", 872), (200, "ptq", 100), (30, "ptq", 6), (900, "pact", 300)]
)
def test_the_gate_gets_all_that_is_not_fitted_on(tmp_path, count, quant, gated):
    np.savez(tmp_path / "data.npz", images=np.zeros((count, 8, 8, 3), np.uint8))
    inputs = inputs_of(tiny_model(), data=tmp_path / "data.npz", quant=quant)
    assert len(inputs.verdict) == gated
    assert sorted([*inputs.verdict.rows, *inputs.fitting.fit.rows]) == list(range(count))


def test_the_gate_stops_at_its_time_but_not_before_48_inputs(tmp_path):
    np.savez(tmp_path / "data.npz", images=leaves(200))
    flags = {"quant": "ptq", "data": tmp_path / "data.npz", "set": {"gate.minutes": 1e-9}}
    assert Bundle.open(deploykit.export(tiny_model(), **flags, out=tmp_path / "b")).manifest.accuracy.count == 48


def test_a_photo_that_keeps_the_labels_from_being_used_is_named(folders, caplog):
    assert inputs_of(tiny_model(), data=folders).verdict.labels
    shutil.copy(next(folders.rglob("*.png")), folders / "stray.png")
    assert inputs_of(tiny_model(), data=folders).verdict.labels is None
    assert "stray.png lies beside the class folders" in caplog.text


def test_each_image_keeps_its_own_mask_where_one_has_none(tmp_path):
    scenes = shapes.write_scenes(tmp_path, 20)
    (scenes / "masks/1.png").unlink()
    verdict = inputs_of(shapes.colour_segmenter(), **shapes.INPUT, labels=shapes.MASK_NAMES, data=scenes).verdict
    assert len(verdict) >= 3
    for file, label in zip(verdict, verdict.labels, strict=True):
        np.testing.assert_array_equal(label.read(), shapes.scene(int(file.stem))[2])


def test_a_trained_model_is_gated_on_what_its_run_held_out(folders, tmp_path, caplog):
    def train(name, **flags):
        return deploykit.train(model=tiny_model(), data=folders, set={"train.steps": 1}, out=tmp_path / name, **flags)

    checkpoint = train("first", seed=3).checkpoint
    moved = shutil.copytree(folders, tmp_path / "moved")
    inputs = inputs_of(tiny_model(), checkpoint=str(checkpoint), data=moved, accelerate=True)
    files = sorted(moved.rglob("*.png"), key=lambda file: (file.parent.name, int(file.stem)))
    held_out = {inputs.fitting.fit.store[row] for row in np.random.default_rng(3).permutation(len(files))[:12]}
    assert set(inputs.verdict) == held_out

    val = tmp_path / "val.npz"
    np.savez(val, images=leaves(5, start=900), labels=np.arange(5))
    checkpoint = str(train("second", val=val).checkpoint)
    assert inputs_of(tiny_model(), checkpoint=checkpoint, data=moved).verdict.path == val
    val.unlink()
    accuracy = deploykit.verify(
        deploykit.export(tiny_model(), checkpoint=checkpoint, quant="ptq", data=moved, keep=0, out=tmp_path / "b")
    ).accuracy
    assert (accuracy.overlap, accuracy.verdict) == (accuracy.count, "warn")
    assert "measured on training data" in caplog.text

"""What users stored with an earlier release opens, whole, in this one."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import deploykit
from deploykit import Predictor
from deploykit.bundle.manifest import FORMAT_VERSION
from deploykit.config.recipes import build_recipe
from deploykit.preparing import training_checkpoints
from tests.formats.freeze import MODEL

FOLDERS = sorted(Path(__file__).parent.glob("[0-9]*"))


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name, autouse=True)
def _frozen(request, tmp_path):
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)


def assert_answers_as_it_did(bundle, name, **options):
    with Predictor(bundle, device="cpu", **options) as predictor:
        scores = {entry.label: entry.score for entry in predictor.predict("photo.png").predictions}
    then = json.loads(Path("answers.json").read_text())[name]["predictions"]
    assert scores == pytest.approx({entry["label"]: entry["score"] for entry in then}, abs=0.03)


def test_every_format_before_the_current_one_is_frozen():
    """The current one is frozen when it is released."""
    earlier = range(1, max(FORMAT_VERSION, training_checkpoints.FORMAT_VERSION))
    assert set(map(str, earlier)) <= {folder.name for folder in FOLDERS}


def test_the_bundle_verifies_and_answers_on_every_cpu_runtime(cli):
    assert (cli("verify").status, cli("inspect", "bundle").status) == (0, 0)
    for runtime in ("openvino", "onnxruntime", "torchscript"):
        assert_answers_as_it_did("bundle", "bundle", runtime=runtime)


@pytest.mark.usefixtures("cli")
def test_the_calibration_table_still_fits_its_model():
    assert_answers_as_it_did(deploykit.export(MODEL, quant="ptq", calib="bundle/calibration.json", out="new"), "bundle")


@pytest.mark.parametrize("quant", ["none", "pact"])
def test_a_training_checkpoint_exports_and_resumes(cli, quant):
    assert_answers_as_it_did(deploykit.export(MODEL, checkpoint=f"{quant}.pt", out="new"), f"{quant}.pt")
    Path("run").mkdir()
    shutil.copy(f"{quant}.pt", "run/last.pt")
    run = cli("train", f"{quant}.yaml", "--set", "train.out=run", "--resume")
    assert (run.status, "step 4/4" in run.err, "step 1/4" in run.err) == (0, True, False)
    assert torch.load("run/last.pt")["progress"]["step"] == 4


@pytest.mark.usefixtures("cli")
def test_every_recipe_field_is_still_known():
    assert build_recipe("every-field.yaml").gate.kept == 0.99

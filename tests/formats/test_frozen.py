"""What users stored with an earlier release opens, whole, in this one."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import deploykit
from deploykit import Predictor
from deploykit.common.bundle.manifest import FORMAT_VERSION
from deploykit.common.config.recipes import build_recipe
from deploykit.compiler.planning import training_checkpoints
from tests.formats.freeze import CLASSES, JOB, MODEL

FOLDERS = sorted(Path(__file__).parent.glob("[0-9]*"))


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name, autouse=True)
def _frozen(request, tmp_path):
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)


def assert_answers_as_it_did(bundle, name, **options):
    with Predictor(bundle, device="cpu", **options) as predictor:
        scores = {entry.label: entry.score for entry in predictor.predict("photo.png").predictions}
    then = json.loads(Path("answers.json").read_text())[name]["predictions"]
    assert scores == pytest.approx({entry["label"]: entry["score"] for entry in then}, abs=0.03)


def test_every_released_format_is_frozen():
    newest = max(FORMAT_VERSION, training_checkpoints.FORMAT_VERSION)
    formats = range(1, newest if "dev" in deploykit.__version__ else newest + 1)
    assert set(map(str, formats)) <= {folder.name for folder in FOLDERS}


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


since_format_2 = pytest.mark.parametrize("_frozen", FOLDERS[1:], ids=lambda folder: folder.name, indirect=True)


@pytest.mark.usefixtures("cli")
@pytest.mark.parametrize(
    ("_frozen", "name"),
    [(folder, bundle.name) for folder in FOLDERS for bundle in sorted(folder.glob("packed/*/"))],
    ids=lambda value: getattr(value, "name", value),
    indirect=["_frozen"],
)
def test_a_packed_bundle_verifies_and_answers(name):
    assert deploykit.verify(f"packed/{name}", device="cpu")
    with Predictor(f"packed/{name}", device="cpu") as predictor:
        now = predictor.predict("scene.png").to_dict()
    then = json.loads(Path("packed/answers.json").read_text())[name]
    assert now.get("variant") == then.get("variant")
    assert now.get("values", []) == pytest.approx(then.get("values", []), abs=0.03)
    found, expected = now.get("predictions", []), then.get("predictions", [])
    assert {entry["label"] for entry in found} == {entry["label"] for entry in expected}
    for entry in expected:
        score, box = pytest.approx(entry["score"], abs=0.03), pytest.approx(entry.get("box", []), abs=1)
        assert (entry["label"], score, box) in [(each["label"], each["score"], each.get("box", [])) for each in found]


@pytest.mark.parametrize("_frozen", FOLDERS[2:], ids=lambda folder: folder.name, indirect=True)
def test_a_bundle_for_a_gpu_opens_with_all_its_files(cli):
    run = cli("inspect", "for-a-gpu")
    assert (run.status, "gpu.onnx" in run.out) == (0, True)


@since_format_2
def test_a_bulk_job_resumes(cli):
    first_line = Path("job.jsonl").read_text()
    classes = CLASSES if json.loads(Path("job.jsonl.job").read_text())["format_version"] >= 3 else []
    assert cli(*JOB, *classes, "--resume").status == 0
    kept, added = Path("job.jsonl").read_text().splitlines(keepends=True)
    assert kept == first_line
    assert json.loads(added)["input"] == "scene.png"


@since_format_2
@pytest.mark.usefixtures("cli")
def test_the_state_of_a_module_from_prepare_qat_loads():
    stored = torch.load("qat.pt")
    module = deploykit.prepare_qat(MODEL, data="data.npz", bits=4)
    module.load_state_dict(stored)
    trained = {key: tensor for key, tensor in module.state_dict().items() if key in stored and "quantized" in key}
    torch.testing.assert_close(trained, {key: stored[key] for key in trained})
    assert len(trained) > 20
    assert deploykit.export(module, out="new")

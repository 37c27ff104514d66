import inspect
import json

import pytest

from deploykit.cli.export import export
from deploykit.common.config.schema import Recipe

RANDOM = ["--allow-random-weights", "--set", "pretrained=false"]


def test_every_flag_is_a_recipe_field():
    assert set(inspect.signature(export).parameters) - set(Recipe.model_fields) == {
        "context",
        "recipe",
        "settings",
        "verbose",
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--quant", "int4"], "--quant: quant cannot be 'int4'"),
        (["--set", "train.step=3"], "did you mean 'train.steps'"),
        (["resnet18.a1_in1"], "did you mean 'resnet18.a1_in1k'"),
        (["torchvision:resnet19"], "no model 'resnet19'"),
        (["--calib", "table.json"], "use --quant ptq"),
        (["test_resnet", *RANDOM, "--quant", "ptq", "--data", "gone"], "no data at gone"),
        (["test_resnet", *RANDOM, "--resize", "8"], "raise --resize"),
    ],
)
def test_a_mistake_gets_one_sentence_and_exit_2(cli, tmp_path, arguments, message):
    run = cli("export", *arguments)
    assert run.status == 2
    assert message in run.err.splitlines()[-1]
    assert "Traceback" not in run.err
    assert not list(tmp_path.iterdir())


def test_export_without_data_says_that_accuracy_was_not_measured(cli, tmp_path):
    quick = ["--set", "train.steps=2", "--set", "calibration.generated_images=8", "--set", "calibration.held_out=4"]
    run = cli("export", "test_resnet", *RANDOM, "--quant", "pact", "--input-size", 64, 64, *quick)
    assert (run.status, run.out) == (0, "")
    assert "Learning thresholds with PACT" in run.err
    assert "Accuracy was not measured" in run.err
    assert "--data" in run.err
    manifest = json.loads((tmp_path / "bundle/manifest.json").read_text())
    assert (manifest["accuracy"], manifest["quantization"]["data"]) == (None, "generated")
    assert "fc.weight" in manifest["model"]["random_weights"]
    assert manifest["preprocessing"]["resize"] == [67, 67]  # the model's own share of 0.95


def test_names_in_place_of_a_label_file_are_told_what_labels_takes(cli):
    run = cli("export", "tests.support:tiny_model", "--labels", "cat,dog")
    assert "There is no file cat,dog; give --labels a file" in run.err

"""The public functions give what the commands print."""

import dataclasses
import inspect
import json

import numpy as np
import pytest
import torch
import typer

import deploykit
from deploykit import GateError, UsageError
from deploykit.cli import make_app
from tests.support import tiny_model


@pytest.fixture
def npz(tmp_path, pixels, labels):
    np.savez(tmp_path / "val.npz", images=pixels, labels=labels)
    return tmp_path / "val.npz"


@pytest.mark.parametrize(
    ("command", "function"),
    [("export", "export"), ("eval", "evaluate"), ("verify", "verify"), ("bench", "bench"), ("train", "train")],
)
def test_every_flag_is_a_typed_keyword(command, function):
    flags = {each.name for each in typer.main.get_command(make_app()).commands[command].params}
    parameters = inspect.signature(getattr(deploykit, function)).parameters
    assert {"set" if flag == "settings" else flag for flag in flags} - {"as_json", "verbose"} <= parameters.keys()
    assert all(each.annotation is not inspect.Parameter.empty for each in parameters.values())


def test_evaluate_gives_the_commands_json_and_is_frozen(cli, float_bundle, npz):
    result = deploykit.evaluate(float_bundle, npz, by_class=True, confusions=2)
    printed = cli("eval", npz, "-b", float_bundle, "--by-class", "--confusions", 2, "--json").out
    assert result.to_dict() == json.loads(printed)
    assert sum(each.count for each in result.classes) == 40
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.count = 0


def test_verify_gives_the_commands_json_and_the_exports_accuracy(cli, int8_bundle):
    result = deploykit.verify(int8_bundle)
    assert result.passed
    assert result.accuracy.count == 10
    assert result.to_dict() == json.loads(cli("verify", "-b", int8_bundle, "--json").out)


def test_a_verification_that_fails_is_false_and_says_why(fp16_bundle):
    result = deploykit.verify(fp16_bundle, strict=True)
    assert not result
    assert "not measured" in result.failure


def test_bench_takes_arrays_and_one_batch_size(float_bundle, pixels):
    result = deploykit.bench(float_bundle, pixels, runtime="onnxruntime", batch_size=np.int64(2), seconds=0.02)
    assert [row.batch_size for row in result.network] == [2]
    assert json.loads(json.dumps(result.to_dict())) == result.to_dict()


def test_train_takes_a_module_and_its_checkpoint_exports_only_with_it(tmp_path, normalised, labels):
    model, data = tiny_model(), (normalised, (labels + 3) % 10)
    result = deploykit.train(model=model, data=data, val=data, epochs=6, lr=0.01, out=tmp_path / "run")
    assert result.best_step > 0
    assert torch.equal(model.fc.weight, tiny_model().fc.weight)
    bundle = deploykit.export(model, checkpoint=result.checkpoint, out=tmp_path / "bundle")
    best_top1 = max(value for _, value in result.curves["held-out top-1"])
    assert deploykit.evaluate(bundle, data).metrics["top1"] == pytest.approx(best_top1)
    with pytest.raises(UsageError, match="trained from a TinyResNet that was given in Python"):
        deploykit.export(checkpoint=result.checkpoint, out=tmp_path / "other")


@pytest.mark.parametrize(
    ("keywords", "named"),
    [
        ({"num_classes": 3}, "`num_classes` is 3"),
        ({"bits": 4, "quant": "none"}, '`bits` has no use with `quant="none"`; use `quant="ptq"`'),
        ({"max_batch": 0}, "`max_batch`: "),
        ({"qaunt": "ptq"}, "did you mean 'quant'"),
        ({"strict": True}, "give `val`"),
    ],
)
def test_errors_name_keywords(tmp_path, keywords, named):
    with pytest.raises((UsageError, GateError)) as raised:
        deploykit.export(tiny_model(), out=tmp_path / "bundle", **keywords)
    assert named in str(raised.value)
    assert "--" not in str(raised.value)


def test_the_same_error_names_a_flag_on_the_command_line(cli, float_bundle, npz):
    with pytest.raises(UsageError, match="give `threshold`, `min_recall` or"):
        deploykit.evaluate(float_bundle, npz, save=True)
    assert "give --threshold, --min-recall or" in cli("eval", npz, "-b", float_bundle, "--save").err

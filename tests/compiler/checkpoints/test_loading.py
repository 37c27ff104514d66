import argparse
import collections
import dataclasses
import datetime
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from torch import nn

from deploykit import ModelError, UsageError
from deploykit.common.config.recipes import build_recipe
from deploykit.compiler.sources.loading import load_model
from tests.support import TinyResNet, tiny_model

RIGHT, OTHER = tiny_model(seed=1).state_dict(), tiny_model(seed=2).state_dict()


@dataclasses.dataclass
class TrainingConfig:
    rate: float = 0.1


class AttributeDict(dict):
    pass


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def under(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def without(pattern, state):
    return {key: value for key, value in state.items() if pattern not in key}


@pytest.fixture
def load(tmp_path):
    def run(*contents, model=None, **flags):
        paths = [content if isinstance(content, Path) else tmp_path / f"{n}.pth" for n, content in enumerate(contents)]
        for content, path in zip(contents, paths, strict=True):
            if content is not path:
                torch.save(content, path)
        return load_model(build_recipe(flags={"checkpoint": paths, **flags}), model or TinyResNet())

    return run


def assert_holds(model, state, **tolerance):
    ours, theirs = (without("num_batches", own) for own in (model.module.state_dict(), state))
    torch.testing.assert_close(ours, theirs, **(tolerance or {"atol": 0, "rtol": 0}))


@pytest.mark.parametrize(
    "content",
    [
        RIGHT,
        without("num_batches_tracked", RIGHT),
        under("module.", RIGHT),
        under("_orig_mod.", RIGHT),
        under("module._orig_mod.", RIGHT),
        {key.replace("block1.", "block1._orig_mod."): value for key, value in RIGHT.items()},
        {"epoch": 3, "model": RIGHT, "optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}}},
        {"state_dict": under("net.backbone.", RIGHT) | {"criterion.weight": torch.ones(10)}},
        {"state_dict": under("teacher.", OTHER) | under("student.", RIGHT)},
        {"teacher": OTHER, "model": RIGHT},
        RIGHT | under("teacher_model.", OTHER),
        {"model_ema": OTHER, "state_dict": RIGHT},
        {"ema": RIGHT},
        {"best": RIGHT, "last": RIGHT},
        [RIGHT, {"lr": 0.1}],
    ],
)
def test_every_usual_layout_loads_fully(load, content):
    assert_holds(load(content), RIGHT)


@pytest.mark.parametrize("name", ["a.pt", "a.th", "a.bin", "a.ckpt", "a.pth.tar", "a.safetensors", "st.bin"])
def test_content_decides_the_format(load, tmp_path, name):
    if name in ("a.safetensors", "st.bin"):
        safetensors.torch.save_file(RIGHT, tmp_path / name)
    else:
        torch.save(RIGHT, tmp_path / name)
    assert_holds(load(tmp_path / name), RIGHT)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_widened(load, dtype):
    assert_holds(load({key: value.to(dtype) for key, value in RIGHT.items()}), RIGHT, atol=1e-4, rtol=1e-2)


def test_the_format_before_pytorch_1_6_needs_the_flag_only_where_pytorch_does_not_read_it_safely(load, tmp_path):
    old = tmp_path / "old.pth"
    torch.save(RIGHT, old, _use_new_zipfile_serialization=False)
    try:
        torch.load(old, weights_only=True)
    except pickle.UnpicklingError:
        with pytest.raises(ModelError, match=r"format of PyTorch before 1\.6.*pass `allow_pickle=True`"):
            load(old)
    else:
        torch.save({"model": RIGHT, "args": argparse.Namespace(lr=0.1)}, old, _use_new_zipfile_serialization=False)
        assert_holds(load(old), RIGHT)
    assert_holds(load(old, allow_pickle=True), RIGHT)


def test_harmless_extras_load_without_the_flag(load, tmp_path):
    extras = {
        "args": argparse.Namespace(lr=0.1, out=Path("runs")),
        "best": np.float64(0.9),
        "history": np.arange(3),
        "hyper_parameters": AttributeDict(width=2),
        "config": TrainingConfig(),
        "seen": collections.defaultdict(list, a=[1]),
        "when": datetime.datetime(2020, 1, 1),
    }
    torch.save({"model": RIGHT, **extras}, tmp_path / "a.pt")
    assert_holds(load(tmp_path / "a.pt"), RIGHT)


@pytest.mark.parametrize("function", [os.mkdir, os.makedirs, Path.mkdir])
def test_pickled_code_runs_only_with_the_flag(load, tmp_path, function):
    marker = tmp_path / "ran"
    content = {"model": RIGHT, "hook": Calls(function, marker)}
    with pytest.raises(ModelError, match=r"can run code.*allow_pickle=True"):
        load(content)
    assert not marker.exists()
    assert_holds(load(content, allow_pickle=True), RIGHT)
    assert marker.exists()


def test_a_whole_pickled_model_needs_the_flag(load):
    with pytest.raises(ModelError, match="allow_pickle=True"):
        load(tiny_model(seed=1))
    assert_holds(load(tiny_model(seed=1), allow_pickle=True), RIGHT)


def test_raw_is_taken_and_said_and_ema_can_be_chosen(load, caplog):
    content = {"state_dict": RIGHT, "state_dict_ema": under("module.", OTHER)}
    assert_holds(load(content), RIGHT)
    assert "Took the raw weights under 'state_dict'" in caplog.text
    assert_holds(load(content, ema=True), OTHER)
    assert_holds(load(content, checkpoint_key="state_dict_ema"), OTHER)
    with pytest.raises(UsageError, match="no checkpoint holds EMA"):
        load(RIGHT, ema=True)


def test_two_sets_with_nothing_to_tell_them_apart_are_refused(load):
    with pytest.raises(UsageError, match=r"several sets.*`checkpoint_key`"):
        load({"fold0": RIGHT, "fold1": OTHER})
    assert_holds(load({"fold0": RIGHT, "fold1": OTHER}, checkpoint_key="fold1"), OTHER)


def test_checkpoints_apply_in_order(load):
    head = {key: OTHER[key] for key in ("fc.weight", "fc.bias")}
    assert_holds(load(RIGHT, head), RIGHT | head)
    assert_holds(load(head, RIGHT), RIGHT)


def test_a_head_of_another_size_is_refused_with_the_fix(load):
    for flags in ({}, {"drop_mismatched": True}):
        with pytest.raises(ModelError, match="num_classes=10"):
            load(RIGHT, model=TinyResNet(classes=3), **flags)
    model = load(RIGHT, model=TinyResNet(classes=3), drop_mismatched=True, allow_random_weights=True)
    assert model.origin.random_weights == ("fc.weight", "fc.bias")
    assert model.origin.weights[0].mismatched["fc.weight"] == "10x32 in the file and 3x32 in the model"


def test_the_report_gives_every_tensor_a_fate(load, caplog):
    content = {key.replace("fc.", "head."): value for key, value in without("stem.0.bias", RIGHT).items()}
    flags = {"rename": [r"^head\.=fc.", "^nothing=x"], "ignore": [r"^block2\.down", "absent"]}
    model = load(under("module.", content | {"aux.weight": torch.ones(1)}), allow_random_weights=True, **flags)
    (report,) = model.origin.weights
    assert report.renamed == {"head.weight": "fc.weight", "head.bias": "fc.bias"}
    assert report.ignored == ("block2.down.weight", "block2.down.bias")
    assert (report.missing, report.unexpected) == (("stem.0.bias",), ("aux.weight",))
    assert len(report.loaded) == len(without("num_batches", RIGHT)) - 3
    assert model.origin.random_weights == ("stem.0.bias", *report.ignored)
    assert [f"'{pattern}' matches no key" in caplog.text for pattern in ("^nothing", "absent", "head")] == [1, 1, 0]


@pytest.mark.parametrize(
    ("content", "flags", "error", "message"),
    [
        (RIGHT, {"ignore": "^fc"}, ModelError, r"2 tensors of TinyResNet would stay random \(fc.weight, fc.bias\)"),
        (without("running_var", RIGHT), {}, ModelError, "would stay random"),
        ({k.replace("fc.", "head."): v for k, v in RIGHT.items()}, {}, ModelError, r'rename="\^head\\\\\.=fc\."'),
        ({"encoder.w": torch.ones(1)}, {}, ModelError, "No key of 0.pth"),
        (RIGHT | {"fc.bias": torch.full((10,), torch.nan)}, {}, ModelError, "fc.bias of 0.pth holds NaN"),
        (RIGHT | {"fc.bias": torch.ones(10, dtype=torch.int8)}, {}, ModelError, "torch.int8 in the file"),
        (RIGHT, {"rename": "block2.conv2=block1.conv2"}, UsageError, "would become block1.conv2.weight"),
        (RIGHT, {"ignore": "*.fc"}, UsageError, "not a valid regular expression"),
        ({"epoch": 1}, {}, ModelError, "holds no named tensors"),
        (Path("gone.pth"), {}, UsageError, "no checkpoint file gone.pth"),
    ],
)
def test_wrong_weights_are_refused(load, content, flags, error, message):
    with pytest.raises(error, match=message):
        load(content, **flags)


def test_a_deeper_network_of_the_same_family_is_refused(load):
    with pytest.raises(ModelError, match=r"weights that the model lacks \(layer1\.2\.conv1"):
        load(timm.create_model("resnet34").state_dict(), model=timm.create_model("resnet18"))


def test_a_model_that_wraps_the_saved_one_gets_a_rule_that_works(load):
    wrapper = nn.ModuleDict({"backbone": TinyResNet()})
    with pytest.raises(ModelError, match=r'rename="\^=backbone\."'):
        load(under("module.", RIGHT), model=wrapper)
    assert_holds(load(under("module.", RIGHT), model=wrapper, rename="^=backbone."), under("backbone.", RIGHT))


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"", "damaged"), (b"PK\x03\x04 cut", "damaged"), (b"some words", "damaged"), (b"<!DOCTYPE html>", "web page")],
)
def test_a_file_that_is_no_checkpoint_is_named(load, tmp_path, data, message):
    (tmp_path / "a.pth").write_bytes(data)
    with pytest.raises(ModelError, match=f"a.pth is (a )?{message}"):
        load(tmp_path / "a.pth")


def test_a_checkpoint_whose_zip_directory_is_damaged_is_named(load, tmp_path):
    torch.save(RIGHT, path := tmp_path / "a.pth")
    before, _, after = path.read_bytes().rpartition(b"PK\x01\x02")  # the signature of the directory's last entry
    path.write_bytes(before + b"????" + after)
    with pytest.raises(ModelError, match=r"a\.pth is damaged"):
        load(path)


def test_inspect_shows_what_a_checkpoint_holds(cli):
    optimizer = {"state": {index: {"exp_avg": torch.ones(3)} for index in range(4)}}
    torch.save({"epoch": np.int64(7), "args": argparse.Namespace(), "ema": RIGHT, "optimizer": optimizer}, "a.ckpt")
    lines = cli("inspect", "a.ckpt").out.splitlines()
    expected = ["epoch = 7", "args = <argparse.Namespace>", "optimizer.state: the state of 4 parameters"]
    assert {*expected, "  fc.weight  float32 (10, 32)"} <= set(lines)

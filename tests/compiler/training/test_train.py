import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import onnx
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from deploykit.common.bundle.reader import Bundle
from deploykit.common.config.training import TrainingSettings
from deploykit.compiler.training import loop
from deploykit.compiler.training.optimizers import learning_rate_share
from deploykit.compiler.training.run_folder import locked
from tests.compiler.training.conftest import COLOURS
from tests.support import need, tiny_model

ROOT = os.pathsep.join(filter(None, [str(Path(__file__).parents[3]), os.environ.get("PYTHONPATH")]))
PACT = {"quant": "pact", "bits": 4, "checkpoint": "three.pth"}


def saved(name="last", folder="runs/job"):
    return torch.load(f"{folder}/{name}.pt", weights_only=True)


def weights(content):
    return content.get("model") or content["student"]


def at_step(monkeypatch, step, action):
    """Changes the loss of one step."""
    loss = loop.Trainer._loss
    monkeypatch.setattr(
        loop.Trainer, "_loss", lambda own, batch: action(loss(own, batch)) if own.step + 1 == step else loss(own, batch)
    )


def test_transfer_then_pact_then_predict_gives_the_folders_names(cli, recipe, colours):
    run = cli("train", recipe({"epochs": 6}, labels=None, model_args={"classes": 3, "named": False}))
    assert (run.status, run.out) == (0, "runs/job/best.pt\n")
    assert "2 mismatched (fc.weight is 10x32 in the file and 3x32 in the model" in run.err
    assert weights(saved("best")).keys() == tiny_model().state_dict().keys()

    best = ["--checkpoint", "runs/job/best.pt", "--quant", "pact", "--data", colours, "--set", "train.steps=2"]
    assert "name that model" in cli("export", *best).err  # a checkpoint does not choose the code that runs
    assert cli("export", "tests.support:TinyResNet", *best).status == 0
    for name in COLOURS:
        line = cli("predict", colours / name / "shot0_0.png", "--format", "jsonl").out
        assert json.loads(line)["predictions"][0]["label"] == name


def test_a_pact_run_saves_the_student_only_and_exports_as_it_is(cli, recipe):
    path = recipe({"distill": 0.5, "live_norm": True, "lr": 1e-3}, **PACT)
    assert cli("train", path).status == 0
    student = weights(saved("best"))
    assert sum(key.endswith("clip_share") for key in student) == 7
    events = EventAccumulator("runs/job").Reload()
    wanted = {"train/loss", "train/lr", "train/images_per_second", "train/eta_seconds", "val/top1", "thresholds/input"}
    assert wanted <= set(events.Tags()["scalars"])

    run = cli("export", "--recipe", path, "--checkpoint", "runs/job/best.pt")
    assert (run.status, "Calibrating" in run.err, "Learning" in run.err) == (0, False, False)
    assert Bundle.open("bundle").manifest.quantization.learned == "thresholds and weights"
    scales = {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load("bundle/cpu.onnx").graph.initializer}
    assert scales["site_block2_relu_4/scale"] == pytest.approx(student["body.site_block2_relu_4.quantizer.high"] / 15)
    other = cli("export", "--recipe", path, "--checkpoint", "ten.pth", "--checkpoint", "runs/job/best.pt")
    assert other.status != 0
    assert "cannot take another" in cli("export", "--recipe", path, "--checkpoint", "runs/job/best.pt", "--bits", 3).err


@pytest.mark.parametrize(
    ("fields", "train"),
    [
        ({}, {"optimizer": "sgd", "mixup": 0.4, "label_smoothing": 0.1, "sampler": "stratified"}),
        (PACT, {"live_norm": True, "lr": 1e-3}),
        ({}, {"loader": "dali", "epochs": 2}),
    ],
    ids=["float", "pact", "dali"],
)
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(cli, recipe, monkeypatch, fields, train):
    if "loader" in train:
        need("nvidia.dali", "dali")
    path = recipe(train, **fields)
    assert cli("train", path, "--set", "train.out=unbroken").status == 0
    with monkeypatch.context() as patch:
        at_step(patch, 7, lambda loss: signal.raise_signal(signal.SIGINT) or loss)  # in the second epoch
        stopped = cli("train", path)
    assert (stopped.status, saved()["progress"]["step"]) == (130, 7)
    assert "holds an earlier run" in cli("train", path).err
    assert "train.lr changed" in cli("train", path, "--resume", "--set", "train.lr=0.5").err
    assert cli("train", path, "--resume").status == 0
    for name in ("last", "best"):
        torch.testing.assert_close(weights(saved(name)), weights(saved(name, "unbroken")), atol=0, rtol=0)


def test_a_loss_that_is_not_finite_names_its_step_and_keeps_the_last_good_checkpoint(cli, recipe, monkeypatch):
    at_step(monkeypatch, 7, lambda loss: loss * torch.nan)
    run = cli("train", recipe())
    assert (run.status, "The loss is nan at step 7" in run.err) == (1, True)
    assert saved()["progress"]["step"] == 5
    assert all(tensor.isfinite().all() for tensor in weights(saved()).values())


def test_another_teacher_teaches_without_labels(cli, recipe, photos):
    teacher = {"model": "tests.support:TinyResNet", "model_args": {"classes": 3}, "checkpoint": "three.pth"}
    torch.save(tiny_model(seed=5, classes=3).state_dict(), "other.pth")
    train = {"teacher": teacher, "lr": 3e-4, "epochs": 8, "live_norm": False, "augment": []}
    assert cli("train", recipe(train, data=str(photos), checkpoint="other.pth")).status == 0
    losses = [event.value for event in EventAccumulator("runs/job").Reload().Scalars("val/loss")]
    assert min(losses) < losses[0] * 0.8
    ten = {"model": "tests.support:TinyResNet", "checkpoint": "ten.pth"}
    assert "The teacher has 10 classes" in cli("train", recipe({"teacher": ten, "out": "other"})).err
    assert "has no labels" in cli("train", recipe({"out": "other"}, data=str(photos))).err


@pytest.mark.parametrize("fields", [{}, PACT], ids=["float", "pact"])
def test_mixed_precision_trains(cli, recipe, fields):
    for amp in ("none", "bfloat16"):
        assert cli("train", recipe({"amp": amp, "steps": 2, "lr": 1e-4, "out": amp}, **fields)).status == 0
    plain, mixed = (weights(saved(folder=amp)) for amp in ("none", "bfloat16"))
    assert any(not torch.equal(plain[key], mixed[key]) for key in plain)
    torch.testing.assert_close(plain, mixed, atol=0.05, rtol=0.05)


def test_sigterm_saves_and_leaves_no_child_process(recipe, tmp_path):
    command = [sys.executable, "-m", "deploykit", "train", recipe({"epochs": 10**5, "workers": 2, "eval_every": 10**5})]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": ROOT},
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            next(line for line in process.stderr if "step 1/" in line)
            os.killpg(process.pid, signal.SIGTERM)
            assert process.wait(timeout=120) == 143, process.stderr.read()
        finally:
            process.kill()
    assert saved(folder=tmp_path / "runs/job")["progress"]["step"] >= 1
    time.sleep(0.2)
    assert subprocess.run(["pgrep", "-s", str(process.pid)], capture_output=True, text=True).stdout == ""


def test_two_processes_train_as_one_and_count_each_held_out_input_once(cli, recipe, tmp_path):
    # 42 inputs leave 35 to fit and 7 to hold out: neither divides by two. Without randomness or batch statistics,
    # two processes with batches of 4 take the steps of one with batches of 8.
    train = {"optimizer": "sgd", "augment": [], "live_norm": False, "lr": 1e-3, "epochs": 2}
    path = recipe(train, calibration={"held_out": 7}, checkpoint="three.pth")
    alone = cli("train", path, "--set", "train.out=alone")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    together = subprocess.run(
        [*torchrun, "-m", "deploykit", "train", path, "--set", "train.batch_size=4"],
        env=os.environ | {"PYTHONPATH": ROOT, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (together.returncode, together.stdout) == (0, "runs/job/best.pt\n"), together.stderr
    ours, theirs = ([line for line in err.splitlines() if "held out" in line] for err in (together.stderr, alone.err))
    assert ours == theirs
    assert all("on 7 inputs" in line for line in ours)
    torch.testing.assert_close(weights(saved()), weights(saved(folder="alone")), atol=1e-5, rtol=1e-4)
    assert len(list((tmp_path / "runs/job").glob("events.*"))) == 1


@pytest.mark.parametrize(
    ("schedule", "shares"),
    [("cosine", [1, 0.854, 0.5, 0]), ("linear", [1, 0.75, 0.5, 0]), ("piecewise", [1, 1, 0.1, 0.01])],
)
def test_the_rate_warms_up_into_its_decay(schedule, shares):
    ours = [
        learning_rate_share(step, 10, TrainingSettings(warmup=0.2, schedule=schedule)) for step in (0, 1, 2, 4, 6, 10)
    ]
    assert ours == pytest.approx([1 / 3, 2 / 3, *shares], abs=1e-3)


def test_a_second_run_in_the_same_folder_is_refused_while_the_first_loads(cli, recipe):
    with locked(Path("runs/job")):
        run = cli("train", recipe())
    assert run.status == 2
    assert "Another run is writing to runs/job" in run.err


@pytest.mark.parametrize("flags", [[], ["--resume"]])
def test_a_kill_between_the_first_two_checkpoints_lets_the_run_start_again(cli, recipe, monkeypatch, flags):
    save = loop.Trainer._save
    with monkeypatch.context() as killed:
        killed.setattr(loop.Trainer, "_save", lambda own, name: sys.exit(137) if name == "last" else save(own, name))
        assert cli("train", recipe({"epochs": 2})).status == 137
    assert cli("train", "job.yaml", *flags).status == 0
    assert saved()["progress"]["step"] == 10

    Path("runs/job/last.pt").unlink()
    assert "give --checkpoint runs/job/best.pt" in cli("train", "job.yaml", *flags).err


def test_a_run_that_never_beats_its_start_says_so_and_so_does_its_export(cli, recipe):
    run = cli("train", recipe({"lr": 0, "epochs": 1, "live_norm": False}))
    assert "Training did not help" in run.err
    assert "still random" in run.err
    assert "Export it" not in run.err
    assert (
        "holds the weights that its run started with"
        in cli("export", "--recipe", "job.yaml", "--checkpoint", "runs/job/best.pt").err
    )

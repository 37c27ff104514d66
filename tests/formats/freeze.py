"""Writes a tiny file of each stored format into a new folder.

python -m tests.formats.freeze tests/formats/3
"""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import chdir, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

import deploykit
from deploykit.common.config.recipes import build_recipe
from deploykit.common.core.inputs import InputSpec
from deploykit.compiler.training.loop import InterruptedTrainingError, Trainer
from deploykit.compiler.training.train import run_training
from tests import shapes, tints
from tests.support import leaves

MODEL = "tests.formats.micro:micro"
JOB = ["predict", "photo.png", "scene.png", "--output", "job.jsonl", "--keyframes", "--device", "cpu"]
CLASSES = ["--classes", "0,2"]  # since format 3


def interrupted(recipe, out):
    """Leaves a `last.pt` from the middle of a run."""
    step = Trainer._step
    Trainer._step = lambda own, *rest: (own.step == 2 and os.kill(os.getpid(), signal.SIGTERM)) or step(own, *rest)
    with suppress(InterruptedTrainingError):
        run_training(build_recipe(recipe, {}, [f"train.out={out}"]), resume=False)
    Trainer._step = step


def other_kinds(scratch):
    """Yields the name and the bundle of each kind of model whose manifest has fields of its own."""
    scenes = shapes.write_scenes(scratch / "scenes", 10)
    int8 = {**shapes.INPUT, "quant": "ptq", "data": scenes / "images", "out": scratch / "bundle"}
    yield "detector", deploykit.export(shapes.ColourDetector(), labels=shapes.NAMES, threshold=0.4, **int8)
    yield "segmenter", deploykit.export(shapes.colour_segmenter(), labels=shapes.MASK_NAMES, **int8)
    yield "multilabel", deploykit.export(MODEL, task="multilabel", out=scratch / "bundle")
    yield "regressor", deploykit.export(MODEL, task="regression", out=scratch / "bundle")
    yield "tiled", deploykit.export(shapes.ColourDetector(), labels=shapes.NAMES, tile=True, **int8)
    with pytest.MonkeyPatch.context() as patch:
        tints.stand_in_for_the_clock(patch)
        flags = tints.FLAGS | tints.write_tints(scratch / "tints") | {"out": scratch / "bundle"}
        yield "cascade", deploykit.export(tints.tint_model(), **flags)
        yield "student", deploykit.export(tints.tint_model(), student="tests.tints:student", **flags)


def freeze_packed_bundles():
    answers = {}
    with TemporaryDirectory() as scratch:
        for name, bundle in other_kinds(Path(scratch)):
            packed = deploykit.pack(bundle, Path("packed", name), opset=13 if name == "regressor" else None).path
            answers[name] = deploykit.Predictor(packed, device="cpu").predict("scene.png").to_dict()
        for_a_gpu = deploykit.export(MODEL, quant="ptq", data="data.npz", target="gpu", out=Path(scratch, "bundle"))
        deploykit.pack(for_a_gpu, "for-a-gpu")
    Path("packed/answers.json").write_text(json.dumps(answers, indent=1) + "\n")


def freeze_half_done_job():
    subprocess.run([sys.executable, "-m", "deploykit", *JOB, *CLASSES], check=True)
    Path("job.jsonl.lock").unlink()
    Path("job.jsonl").write_text(Path("job.jsonl").read_text().splitlines(keepends=True)[0])


def freeze():
    images = leaves(20, spec=InputSpec(height=16, width=16))
    np.savez_compressed("data.npz", images=images, labels=np.arange(20) % 3)
    Image.fromarray(images[0]).resize((30, 20)).save("photo.png")
    for quant in ("none", "pact"):
        fields = {"model": MODEL, "quant": quant, "device": "cpu", "train": {"steps": 4, "augment": ["flip"]}}
        Path(f"{quant}.yaml").write_text(yaml.safe_dump(fields | {"version": 1, "data": "data.npz"}))
        interrupted(f"{quant}.yaml", "run")
        shutil.move("run/last.pt", f"{quant}.pt")
        shutil.rmtree("run")
    Path("every-field.yaml").write_text(
        yaml.safe_dump(build_recipe().model_dump(mode="json", exclude={"allow_pickle"}))
    )

    answers = {}
    sources = {
        "bundle": {"quant": "ptq", "data": "data.npz"},
        "none.pt": {"checkpoint": "none.pt"},
        "pact.pt": {"checkpoint": "pact.pt"},
    }
    for name, flags in sources.items():
        out = deploykit.export(MODEL, **flags, out="bundle" if name == "bundle" else "other")
        answers[name] = deploykit.Predictor(out, device="cpu").predict("photo.png").to_dict()
    shutil.rmtree("other")
    Path("answers.json").write_text(json.dumps(answers, indent=1) + "\n")

    torch.save(deploykit.prepare_qat(MODEL, data="data.npz", bits=4).state_dict(), "qat.pt")
    Image.fromarray(shapes.scene(0)[0]).save("scene.png")
    freeze_packed_bundles()
    freeze_half_done_job()


if __name__ == "__main__":
    sys.path[0] = str(Path.cwd())
    Path(sys.argv[1]).mkdir()
    with chdir(sys.argv[1]):
        freeze()

"""What int8 keeps of a binary, a multi-label and two embedding models, and that the gate fails ruined ones.

python benchmarks/tasks.py [binary] [multilabel] [embedding]
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
import yaml
from common import WORK, data_folder, deploykit, hardware
from sklearn import metrics as sklearn

from deploykit import Predictor
from deploykit.common.bundle.reader import Bundle
from deploykit.common.config.recipes import build_recipe
from deploykit.compiler.sources.loading import load_model

FOLDER = WORK / "tasks"
CAT = 3
CIFAR_INPUT = ["--input-size", 32, 32, "--resize", 32, "--interpolation", "bilinear"]
CIFAR_INPUT += ["--mean", 0.485, 0.456, 0.406, "--std", 0.229, 0.224, 0.225]


def cifar(name: str) -> tuple[np.ndarray, np.ndarray]:
    with np.load(data_folder() / f"cifar10/{name}.npz") as arrays:
        return arrays["images"], arrays["labels"]


def resnet20() -> torch.nn.Module:
    flags = {"checkpoint": data_folder() / "cifar10/resnet20-12fca82f.th", "allow_pickle": True}
    return load_model(build_recipe("cifar10-resnet20", flags)).module.eval()


def one_logit() -> torch.nn.Module:
    """ResNet-20 with a head that tells cats from the rest."""
    model = resnet20()
    model.linear = torch.nn.Linear(64, 1)
    model.linear.load_state_dict(torch.load(FOLDER / "cat_head.pt"))
    return model


def two_classes() -> torch.nn.Module:
    """The same with a softmax over two logits."""
    model = one_logit()
    head, model.linear = model.linear, torch.nn.Linear(64, 2)
    model.linear.load_state_dict({name: torch.cat([-own, own]) / 2 for name, own in head.state_dict().items()})
    return model


@torch.no_grad()
def outputs(model: torch.nn.Module, images: np.ndarray) -> np.ndarray:
    normalised = (images / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    batches = torch.tensor(normalised, dtype=torch.float32).permute(0, 3, 1, 2).split(100)
    return torch.cat([model(batch) for batch in batches]).numpy()


def rare_cats(name: str, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Writes a part of CIFAR-10 in which one image in twenty is a cat."""
    images, labels = cifar(name)
    cats, others = (
        np.random.default_rng(0).permutation(np.flatnonzero(each)) for each in (labels == CAT, labels != CAT)
    )
    rows = np.concatenate([cats[: count // 20], others[: count - count // 20]])
    np.savez(FOLDER / f"cats-{name}.npz", images=images[rows], labels=(labels[rows] == CAT).astype(int))
    return images[rows], labels[rows] == CAT


def export(name: str, *flags: object) -> Path:
    """Prints the exit status, and the accuracy or the error."""
    command = [sys.executable, "-m", "deploykit", "export", *map(str, flags), "-o", str(FOLDER / name)]
    run = subprocess.run(command, stderr=subprocess.PIPE, text=True)
    said = run.stderr.splitlines()[-1]
    if not run.returncode:
        manifest = Bundle.open(FOLDER / name).manifest
        in_float = len(manifest.quantization.float_layers)
        said = f"{manifest.outcome_of(manifest.accuracy)}: {manifest.accuracy}; {in_float} layers in float"
    print(f"{name}: exit {run.returncode}: {said}\n", flush=True)
    return FOLDER / name


def binary() -> None:
    from sklearn.linear_model import LogisticRegression

    body = resnet20()
    body.linear = torch.nn.Identity()
    images, truth = rare_cats("train10k", 4000)
    fitted = LogisticRegression(max_iter=1000).fit(outputs(body, images), truth)
    torch.save({"weight": torch.tensor(fitted.coef_), "bias": torch.tensor(fitted.intercept_)}, FOLDER / "cat_head.pt")

    images, truth = rare_cats("test", 4000)
    val = FOLDER / "cats-test.npz"
    flags = [*CIFAR_INPUT, "--quant", "ptq", "--data", FOLDER / "cats-train10k.npz", "--val", val]
    bundle = export("one-logit", f"{__file__}:one_logit", *flags)
    expected = torch.tensor(outputs(one_logit(), images)[:, 0]).sigmoid().numpy()
    with Predictor(bundle, precision="float32") as predictor:
        results = predictor.predict_many(list(images))
        scores = [next(each.score for each in result.predictions if each.index == 1) for result in results]
    print("largest difference from PyTorch's scores:", np.abs(scores - expected).max())
    print("eval:", json.loads(deploykit("eval", val, "-b", bundle, "--precision", "float32", "--json"))["metrics"])
    at_half = (sklearn.precision_score(truth, expected >= 0.5), sklearn.recall_score(truth, expected >= 0.5))
    print("scikit-learn's AUC, precision and recall:", sklearn.roc_auc_score(truth, expected), *at_half, "\n")
    export("one-logit-2-bits", f"{__file__}:one_logit", *flags, "--bits", 2)
    export("two-classes-2-bits", f"{__file__}:two_classes", *flags, "--bits", 2)


def multilabel() -> None:
    """Each image is two CIFAR-10 images side by side, and has the tags of both."""
    for name in ("train10k", "test"):
        images, labels = cifar(name)
        left, right = np.random.default_rng(0).permutation(len(images))[:6000].reshape(2, -1)
        tags = np.eye(10, dtype=np.uint8)[labels[left]] | np.eye(10, dtype=np.uint8)[labels[right]]
        np.savez(FOLDER / f"pairs-{name}.npz", images=np.concatenate([images[left], images[right]], 2), labels=tags)
    recipe = {
        "model": f"{Path(__file__).resolve()}:resnet20",
        "task": "multilabel",
        "input_size": [32, 64],
        "resize_to": [32, 64],
        "interpolation": "bilinear",
        "mean": [0.485, 0.456, 0.406],
        "std": [0.229, 0.224, 0.225],
        "data": "pairs-train10k.npz",
        "train": {"epochs": 2, "batch_size": 32, "lr": 0.002, "out": str((FOLDER / "run").resolve())},
    }
    (FOLDER / "pairs.yaml").write_text(yaml.safe_dump(recipe))
    if not (FOLDER / "run/best.pt").exists():
        deploykit("train", FOLDER / "pairs.yaml")
    flags = ["--checkpoint", FOLDER / "run/best.pt", "--quant", "ptq", "--val", FOLDER / "pairs-test.npz"]
    export("multilabel", "--recipe", FOLDER / "pairs.yaml", *flags)


def embedding() -> None:
    flags = ["--quant", "ptq", "--data", data_folder() / "flowers/train", "--val", data_folder() / "flowers/val"]
    export("resnet18-headless", "resnet18.a1_in1k", "--num-classes", 0, *flags)
    export("dinov2-small", "hf:facebook/dinov2-small", *flags)


if __name__ == "__main__":
    print(hardware())
    FOLDER.mkdir(parents=True, exist_ok=True)
    for part in sys.argv[1:] or ("binary", "multilabel", "embedding"):
        {"binary": binary, "multilabel": multilabel, "embedding": embedding}[part]()

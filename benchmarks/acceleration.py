"""`export --accelerate` against NNCF with OpenVINO and OpenCV at its best batch, from file to answer, in one run.

python benchmarks/acceleration.py [ROW...]

The search sees `fit.txt` or `flowers/train`. Speed and accuracy are measured on `check.txt` or `flowers/val`.
"""

import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import timm
import torch
import yaml
from common import WORK, data_folder, deploykit, hardware, listed, sample
from peers import Peers, Top5, at_best_batch, rate
from sklearn.linear_model import LogisticRegression
from timm_script import Files

from deploykit.common.bundle.reader import Bundle
from deploykit.common.core.limits import Limits
from deploykit.runtime.inference.cascade import Cascade
from deploykit.runtime.inference.workers import Workers

TURNS = 7
R18, R50, VIT = "resnet18.a1_in1k", "resnet50.a1_in1k", "hf:google/vit-base-patch16-224"


class Row(NamedTuple):
    model: str
    on_flowers: bool
    keep: float


ROWS = {
    "resnet50-flowers": Row(R50, True, 0.99),
    "resnet18-flowers": Row(R18, True, 0.99),
    "resnet50-imagenet": Row(R50, False, 0.99),
    "resnet50-imagenet-97": Row(R50, False, 0.97),
    "vit-imagenet": Row(VIT, False, 0.99),
}


def flowers(part: str) -> tuple[list[Path], list[int]]:
    folders = sorted(folder for folder in (data_folder() / "flowers" / part).iterdir() if folder.is_dir())
    rows = [(file, label) for label, folder in enumerate(folders) for file in sorted(folder.iterdir())]
    rows = [rows[at] for at in np.random.default_rng(0).permutation(len(rows))]
    return [file for file, _ in rows], [label for _, label in rows]


def fine_tuned(model: str) -> Path:
    """Two epochs of the whole network. They leave its new head far from converged, so that is then fitted alone."""
    run = (WORK / f"flowers-{model}").resolve()
    if not (run / "best.pt").exists():
        train = {"epochs": 2, "batch_size": 16, "lr": 5e-4, "augment": ["flip"], "out": str(run)}
        recipe = {"model": model, "num_classes": 5, "data": str(data_folder() / "flowers/train"), "train": train}
        (WORK / "flowers.yaml").write_text(yaml.safe_dump(recipe))
        deploykit("train", WORK / "flowers.yaml")
    if not (run / "refitted.pt").exists():
        module = timm.create_model(model, num_classes=5).eval()
        module.load_state_dict(torch.load(run / "best.pt")["model"])
        refit_head(module)
        torch.save(module.state_dict(), run / "refitted.pt")
    return run / "refitted.pt"


@torch.no_grad()
def refit_head(module: torch.nn.Module) -> None:
    files, labels = flowers("train")
    batches = torch.utils.data.DataLoader(Files(files, module), 8)
    features = torch.cat([module.forward_head(module.forward_features(each), pre_logits=True) for each in batches])
    fitted = LogisticRegression(max_iter=1000).fit(features.numpy(), labels)
    module.fc.load_state_dict({"weight": torch.tensor(fitted.coef_), "bias": torch.tensor(fitted.intercept_)})


def exported(name: str, row: Row) -> Bundle:
    path = WORK / f"accelerated-{name}"
    if not path.exists():
        flags = [row.model, "--data", sample("fit.txt"), "--val", sample("check.txt")]
        if row.on_flowers:
            root = data_folder() / "flowers"
            flags = [row.model, "--num-classes", 5, "--checkpoint", fine_tuned(row.model)]
            flags += ["--data", root / "train", "--val", root / "val"]
        start = time.perf_counter()
        deploykit("export", *flags, "--accelerate", "--keep", row.keep, "-o", path)
        print(f"The export took {(time.perf_counter() - start) / 60:.1f} minutes.")
    return Bundle.open(path)


class HubModel(torch.nn.Module):
    """A Hugging Face classifier, as the peers take a timm model."""

    def __init__(self, name: str) -> None:
        from transformers import AutoModelForImageClassification

        super().__init__()
        self.model = AutoModelForImageClassification.from_pretrained(name.removeprefix("hf:"))
        self.pretrained_cfg = {"input_size": (3, 224, 224), "crop_pct": 1, "mean": (0.5,) * 3, "std": (0.5,) * 3}

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x).logits


def peers_for(row: Row) -> Peers:
    if row.model == VIT:
        return Peers("vit", listed("fit.txt")[0][:64], module=HubModel(VIT).eval())
    if not row.on_flowers:
        return Peers(row.model)
    module = timm.create_model(row.model, num_classes=5)
    module.load_state_dict(torch.load(fine_tuned(row.model)))
    return Peers(f"flowers-{row.model}", flowers("train")[0][:256], module=module.eval())


def top1(run: Top5, files: Sequence[Path], labels: Sequence[int]) -> float:
    return float(np.mean([answer[0] == label for answer, label in zip(run(files), labels, strict=True)]))


def ours(cascade: Cascade) -> Top5:
    """What `predict_many` does, for any choice of variants."""
    workers = Workers(cascade)

    def run(files: Sequence[Path]) -> list[list[int]]:
        results = workers.stream(list(files), partial(cascade.results, topk=5))
        return [[entry.index for entry in result.predictions] for result in results]

    return run


def measure(name: str, row: Row) -> None:
    bundle, peers = exported(name, row), peers_for(row)
    manifest = bundle.manifest
    print(f"\n{name}: {manifest.variants[0].description}; {manifest.acceleration!r}\n{manifest.accuracy}\n")
    files, labels = flowers("val") if row.on_flowers else listed("check.txt")

    cascade = Cascade.open(bundle, "auto", "cpu", "cpu", "auto", Limits())
    timed = files[:96] if row.model == VIT else files[:400]
    batch, peer = at_best_batch(partial(peers.with_opencv, 224), timed)
    the_peer = f"the peer at 224, in batches of {batch}"
    contenders = {
        the_peer: peer,
        "deploykit, accelerated": ours(cascade),
        "deploykit, plain int8": ours(replace(cascade, variants=cascade.variants[-1:])),
    }
    if row.model != VIT:  # the size is picked on the very photos that are measured, which favours the peer
        for side in range(96, 224, 16):
            smaller = peers.with_opencv(side, batch)
            if top1(smaller, files, labels) >= row.keep * manifest.accuracy.float_top1:
                contenders[f"the peer at {side}, the least that keeps as much"] = smaller
                break

    accuracies = {contender: top1(run, files, labels) for contender, run in contenders.items()}  # also warms them up
    turns = [{contender: rate(run, timed) for contender, run in contenders.items()} for _ in range(TURNS)]
    print("| | images/s | times the peer (range) | top-1 |\n|---|---|---|---|")
    for contender, accuracy in accuracies.items():
        speed = statistics.median(turn[contender] for turn in turns)
        ratios = [turn[contender] / turn[the_peer] for turn in turns]
        ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {contender} | {speed:.1f} | {ratio} | {accuracy:.1%} |", flush=True)


if __name__ == "__main__":
    print(hardware())
    WORK.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[1:] or ROWS:
        measure(name, ROWS[name])

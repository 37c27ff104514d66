"""The host's work from a GPU's outputs to a result, for SSD300 and a segmenter of 21 classes at 520x520.

python benchmarks/host_work.py [CHECKOUT]

The engine takes no time: it hands over stored outputs. Those are made from COCO's boxes and masks, in the shapes that
SSD300 and DeepLabV3 give. The condensed outputs take turns with the whole ones, and with the whole ones in another
checkout of deploykit, such as one of 0.2. It exits 1 if their results differ.
"""

import hashlib
import json
import os
import pickle
import subprocess
import sys
import time
from dataclasses import fields
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
IMAGES, TURNS = 24, 3
MODELS = {
    "SSD300": {"task": "detection", "width": 91, "locations": (8732,), "background": "first", "nms": 0.45},
    "segmenter": {"task": "segmentation", "width": 21, "locations": (520, 520)},
}


def detector_outputs(coco, image, random):
    """Each object excites 20 candidates. Of the rest, about 1,500 have a class that reaches 0.01."""
    logits = random.normal(0, 1, (8732, 91))
    logits[:, 0] = random.normal(8.3, 1.5, 8732).clip(4)
    start = random.uniform(0, 0.8, (8732, 2))
    boxes = np.concatenate([start, start + 0.2], axis=1)
    for each in coco.imgToAnns[image["id"]]:
        rows, (x, y, width, height) = random.choice(8732, 20), each["bbox"]
        logits[rows, each["category_id"]] = logits[rows, 0] + random.normal(-0.5, 2, 20)
        corners = np.array([x, y, x + width, y + height]) + random.normal(0, 0.04, (20, 4)) * ((width, height) * 2)
        boxes[rows] = corners / ((image["width"], image["height"]) * 2)
    return {"logits": logits, "boxes": boxes}


def segmenter_outputs(coco, image, random):
    """As in DeepLabV3, the logits are enlarged from a grid of 65 cells."""
    import torch
    from torch.nn.functional import interpolate

    logits = np.zeros((21, image["height"], image["width"]), np.float32)
    logits[0] = 5
    for each in coco.imgToAnns[image["id"]]:
        logits[1 + each["category_id"] % 20, coco.annToMask(each) > 0] = 10
    coarse = interpolate(torch.tensor(logits)[None], (65, 65), mode="area") + torch.tensor(
        random.normal(0, 0.5, (21, 65, 65))
    )
    return {"logits": interpolate(coarse.float(), (520, 520), mode="bilinear")[0].numpy()}


def write_outputs(folder: Path) -> None:
    import torch
    from common import data_folder
    from pycocotools.coco import COCO

    from deploykit.common.core.outputs import Meaning
    from deploykit.compiler.objectives.condensing import Condensing

    coco, random = COCO(data_folder() / "coco/instances.json"), np.random.default_rng(0)
    for (name, meaning), make in zip(MODELS.items(), (detector_outputs, segmenter_outputs), strict=True):
        condensing, rows = Condensing(Meaning(**meaning)), []
        for image in list(coco.imgs.values())[:IMAGES]:
            whole = {key: values[None].astype(np.float32) for key, values in make(coco, image, random).items()}
            small = zip(condensing.outputs, condensing(*map(torch.tensor, whole.values())), strict=True)
            rows.append(((image["height"], image["width"]), whole, {spec.name: each.numpy() for spec, each in small}))
        (folder / name).write_bytes(pickle.dumps(rows))


def part(name: str):
    """Imports a module of deploykit. In 0.2, its name lacks the first part."""
    is_banded = (Path(import_module("deploykit").__file__).parent / "common").is_dir()
    return import_module(f"deploykit.{name if is_banded else name.partition('.')[2]}")


def measure(folder: str, name: str, form: str) -> None:
    """Prints the CPU time and the bytes for an image, and a digest of the results."""
    part("common.host.memory").keep_freed_memory()  # as the command line does
    settings, kind = dict(MODELS[name]), part("common.core.outputs").Meaning
    if "places" in {each.name for each in fields(kind)}:
        settings["places"] = settings.pop("locations")
    classes = part("common.core.classes").Classes(labels=tuple(map(str, range(settings["width"]))))
    task, side = part("common.tasks.registry").make_task(classes, kind(**settings)), 300 if name == "SSD300" else 520
    spec = part("common.core.inputs").InputSpec(height=side, width=side)
    steps = part("common.core.preprocessing").Preprocessing(
        resize=(side, side), keep_ratio=False, interpolation="bilinear", mean=(0, 0, 0), std=(1, 1, 1)
    )
    rows, handed_over = pickle.loads(Path(folder, name).read_bytes()), []

    def run(pixels, condensed=False):
        outputs = rows[pixels[0]][1 + condensed]
        handed_over.extend(each.nbytes for each in outputs.values())
        return outputs

    framing = part("common.core.geometry").Framing
    variant = part("runtime.inference.cascade").OpenVariant(
        SimpleNamespace(framings=lambda sizes: [framing(size, spec, steps) for size in sizes]),
        SimpleNamespace(run=run, graph=SimpleNamespace(variant="full")),
        **({"condenses": True} if form == "condensed" else {}),
    )
    seconds, digest = [], hashlib.sha256()
    for number, (size, _, _) in [*enumerate(rows)] * 2:  # the first round only warms up
        block = SimpleNamespace(pixels=np.array([number]), owners=[0])
        loaded = SimpleNamespace(blocks=[block], errors={}, frames={}, sizes={0: [size]})
        start = time.process_time()
        (shown,) = task.show([each.answer for each in variant.answer(task, ["photo"], loaded)], 5)
        seconds.append(time.process_time() - start)
        digest.update(repr([(each.index, each.score, each.box) for each in shown.predictions]).encode())
        digest.update(b"" if shown.mask is None else shown.mask.tobytes())
    print(json.dumps([1000 * np.mean(seconds[len(rows) :]), sum(handed_over) / len(seconds) / 1e6, digest.hexdigest()]))


def main(*others: str) -> None:
    sides = {"condensed": ROOT, "whole": ROOT} | {other: Path(other).resolve() for other in others}
    is_same = True
    with TemporaryDirectory() as folder:
        write_outputs(Path(folder))
        print("| Model | Outputs | MB an image | ms an image | Condensed takes | Same results |\n" + "|---" * 6 + "|")
        for name in MODELS:
            turns = {form: [] for form in sides}
            for form, checkout in [*sides.items()] * TURNS:
                command = [sys.executable, __file__, "--measure", folder, name, form]
                output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(checkout)})
                turns[form].append(json.loads(output))
            ours, _, our_digest = min(turns["condensed"])
            for form, (spent, megabytes, digest) in zip(turns, map(min, turns.values()), strict=True):
                print(
                    f"| {name} | {form} | {megabytes:.2f} | {spent:.2f} | {ours / spent:.2f} | {digest == our_digest} |"
                )
                is_same = is_same and digest == our_digest
    sys.exit(not is_same)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure(*sys.argv[2:])
    else:
        main(*sys.argv[1:])

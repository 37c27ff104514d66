"""Whether the drift rule stays quiet on ordinary traffic, and how soon other traffic trips it.

python benchmarks/drift.py

Each model is measured on a few hundred photos. Its answers to other photos then go to the server's own watch, in seeded
orders: 10,000 ordinary ones, or 500 ordinary ones and then changed ones. A row counts the changed ones until the alert.
The photos at hand are fewer than 10,000, so they repeat, which makes a false alarm more likely than it is in use.
"""

import numpy as np
from common import WORK, data_folder, listed
from PIL import Image

import deploykit
from deploykit.api.data import open_for_bundle
from deploykit.common.bundle.reader import Bundle
from deploykit.runtime.checks.evaluation import Lead, decide_all
from deploykit.runtime.inference.cascade import Cascade
from deploykit.runtime.serving.drift import DriftWatch

ORDERS, MEASURED = 20, 300


def pixels(files: list) -> list[np.ndarray]:
    return [np.asarray(Image.open(file).convert("RGB").resize((256, 256))) for file in files]


def until_alert(cascade: Cascade, before: list[Lead], leads: list[Lead]) -> int | None:
    watch = DriftWatch(cascade)
    for lead in before:
        watch.count(lead)
    for number, lead in enumerate(leads, 1):
        watch.count(lead)
        if max(watch.drift.values(), default=0) > 1:
            return number
    return None


def measure(name: str, source: dict, photos: list[np.ndarray], foreign: list[np.ndarray], measured: int) -> None:
    path, random = WORK / f"drift-{name}", np.random.default_rng(0)
    photos = [photos[row] for row in random.permutation(len(photos))]
    if not path.exists():
        deploykit.export(**source, out=path)
    deploykit.verify(path, np.stack(photos[:measured]), save=True)
    cascade = Cascade.open(Bundle.open(path), device="cpu")

    def leads(images: list[np.ndarray]) -> list[Lead]:
        return list(decide_all(cascade, open_for_bundle(np.stack(images), cascade.manifest)).leads.values())

    def drawn(pool: list[Lead], count: int) -> list[Lead]:
        return [pool[row] for row in np.resize(random.permutation(len(pool)), count)]

    ordinary, others = leads(photos[measured:]), photos[measured : measured + 500]
    alarms = sum(until_alert(cascade, [], drawn(ordinary, 10_000)) is not None for _ in range(ORDERS))
    print(f"| {name}, measured on {measured} | ordinary | {alarms} of {ORDERS} | |", flush=True)
    changed = {f"1/{part} as bright": [image // part for image in others] for part in (2, 4, 8)}
    for title, images in (changed | {"another domain": foreign}).items():
        pool = leads(images)
        found = [until_alert(cascade, drawn(ordinary, 500), drawn(pool, 500)) for _ in range(ORDERS)]
        tripped = [count for count in found if count]
        print(f"| | {title} | {len(tripped)} of {ORDERS} | {max(tripped, default='')} |", flush=True)


if __name__ == "__main__":
    folder = data_folder()
    cifar = list(np.load(folder / "cifar10/test.npz")["images"])
    flowers = pixels(sorted(folder.glob("flowers/val/*/*.jpg")))
    small = [np.asarray(Image.fromarray(each).resize((32, 32))) for each in flowers]
    resnet20 = {
        "recipe": "cifar10-resnet20",
        "checkpoint": folder / "cifar10/resnet20-12fca82f.th",
        "allow_pickle": True,
    }
    print("| Model | Traffic | Alerts | Most requests until one |")
    for measured in (MEASURED, 5000):
        measure("cifar10-resnet20", resnet20 | {"quant": "ptq"}, cifar, small, measured)
    for model in ("resnet18.a1_in1k", "mobilenetv3_small_100.lamb_in1k"):
        measure(model, {"model": model}, pixels(listed("list.txt")[0]), flowers, MEASURED)

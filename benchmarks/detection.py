"""DETR at 640x640 on the COCO sample: AP and speed of the bundle, against transformers and pycocotools.

python benchmarks/detection.py [accuracy] [speed]
"""

import contextlib
import io
import statistics
import sys
import time
from pathlib import Path

import torch
from common import WORK, data_folder, hardware
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from transformers import AutoImageProcessor, AutoModelForObjectDetection
from zoo import ZOO, exported

import deploykit

NAME, SIDE = "facebook/detr-resnet-50", 640
TURNS, FILES_A_TURN = 5, 8


class Eager:
    def __init__(self) -> None:
        self.model = AutoModelForObjectDetection.from_pretrained(NAME).eval()
        self.processor = AutoImageProcessor.from_pretrained(NAME, size={"height": SIDE, "width": SIDE})

    @torch.inference_mode()
    def boxes(self, file: Path) -> list[tuple[list[float], int, float]]:
        image = Image.open(file).convert("RGB")
        outputs = self.model(**self.processor(image, return_tensors="pt"))
        (found,) = self.processor.post_process_object_detection(outputs, 0, [image.size[::-1]])
        return list(zip(*(found[key].tolist() for key in ("boxes", "labels", "scores")), strict=True))


def ap_by_pycocotools(coco: COCO, found: dict[int, list[tuple[list[float], int, float]]]) -> float:
    """DETR's class indices are COCO's category ids."""
    detections = [
        {"image_id": image, "category_id": index, "bbox": [x0, y0, x1 - x0, y1 - y0], "score": score}
        for image, boxes in found.items()
        for (x0, y0, x1, y1), index, score in boxes
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(coco, coco.loadRes(detections), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return evaluation.stats[0]


def compare_accuracy(bundle: Path, labels: Path, eager: Eager, coco: COCO, files: dict[int, Path]) -> None:
    accuracy = deploykit.verify(bundle, labels).accuracy
    print(accuracy, flush=True)
    with deploykit.Predictor(bundle, device="cpu", threshold=0.01) as predictor:
        results = zip(files, predictor.predict_many(list(files.values())), strict=True)
        ours = {key: [(each.box, each.index, each.score) for each in result.predictions] for key, result in results}
    print(f"int8 AP: {accuracy.metrics['ap']:.4%} by deploykit, {ap_by_pycocotools(coco, ours):.4%} by pycocotools")
    theirs = ap_by_pycocotools(coco, {key: eager.boxes(file) for key, file in files.items()})
    print(f"float AP: {accuracy.float_metrics['ap']:.2%} in the bundle, {theirs:.2%} in transformers", flush=True)


def compare_speed(bundle: Path, eager: Eager, files: list[Path]) -> None:
    rates = []
    with deploykit.Predictor(bundle, device="cpu") as predictor:
        for _ in range(TURNS):
            start = time.perf_counter()
            list(predictor.predict_many(files))
            between = time.perf_counter()
            list(map(eager.boxes, files))
            rates.append((len(files) / (between - start), len(files) / (time.perf_counter() - between)))
    print("images/s: deploykit {:.2f}, transformers {:.2f}".format(*map(statistics.median, zip(*rates, strict=True))))
    print(f"ratio: {statistics.median(own / other for own, other in rates):.2f}")


if __name__ == "__main__":
    print(hardware())
    labels = data_folder() / "coco/instances.json"
    bundle, _ = exported(ZOO["DETR"], WORK / "zoo/DETR/bundle", with_data=True)
    coco, eager = COCO(labels), Eager()
    files = {key: labels.parent / "images" / image["file_name"] for key, image in coco.imgs.items()}
    wanted = sys.argv[1:] or ["accuracy", "speed"]
    if "accuracy" in wanted:
        compare_accuracy(bundle, labels, eager, coco, files)
    if "speed" in wanted:
        compare_speed(bundle, eager, list(files.values())[:FILES_A_TURN])

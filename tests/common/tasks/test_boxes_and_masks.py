"""The arithmetic of detection and segmentation, against pycocotools, torchvision, PyTorch and scikit-learn."""

import numpy as np
import pytest
import torch
from sklearn.metrics import jaccard_score
from torchvision.ops import batched_nms

from deploykit import UsageError
from deploykit.common.core.annotations import VOID, TrueBoxes, TrueMask
from deploykit.common.core.classes import Classes
from deploykit.common.core.geometry import Framing
from deploykit.common.core.outputs import Meaning
from deploykit.common.tasks.average_precision import MatchedImages
from deploykit.common.tasks.boxes import Found, non_max_suppression
from deploykit.common.tasks.detection import _warn_of_limit
from deploykit.common.tasks.masks import class_map
from deploykit.common.tasks.registry import make_task
from tests.support import PREPROCESSING, SPEC, need


def random_boxes(random, count):
    starts = random.uniform(0, 60, (count, 2))
    return np.hstack([starts, starts + random.uniform(10, 50, (count, 2))])


def random_image(random):
    """Some objects, of which a few are crowds, with several near misses of each and some stray boxes."""
    count = random.integers(0, 6)
    corners, classes, is_crowd = random_boxes(random, count), random.integers(0, 3, count), random.random(count) < 0.2
    near = corners.repeat(3, axis=0) + random.normal(0, 1.5, (3 * count, 4))
    boxes = np.vstack([near, random_boxes(random, 4)])
    guessed = np.append(classes.repeat(3), random.integers(0, 4, 4))
    order = random.permutation(len(boxes))
    scores = np.sort(random.random(len(boxes)))[::-1]
    return Found(boxes[order], guessed[order], scores), TrueBoxes(corners, classes, is_crowd, is_crowd)


def by_pycocotools(images):
    need("pycocotools", "dev")
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def entry(number, box, index):
        x0, y0, x1, y1 = box
        return {"image_id": number, "category_id": int(index), "bbox": [x0, y0, x1 - x0, y1 - y0], "area": 1}

    objects, detections = [], []
    for number, (found, truth) in enumerate(images):
        for box, index, is_crowd in zip(truth.corners, truth.classes, truth.is_crowd, strict=True):
            objects.append(entry(number, box, index) | {"id": len(objects) + 1, "iscrowd": int(is_crowd)})
        detections += [
            entry(number, box, index) | {"score": score} for box, index, score in zip(*found[:3], strict=True)
        ]
    coco = COCO()
    coco.dataset = {
        "images": [{"id": number} for number in range(len(images))],
        "categories": [{"id": index} for index in range(4)],
        "annotations": objects,
    }
    coco.createIndex()
    evaluation = COCOeval(coco, coco.loadRes(detections), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return {"ap": evaluation.stats[0], "ap50": evaluation.stats[1]}


@pytest.mark.parametrize("seed", range(5))
def test_ap_is_that_of_pycocotools_with_crowds_and_empty_images(seed):
    random = np.random.default_rng(seed)
    images = [random_image(random) for _ in range(30)]
    task = make_task(Classes.numbered(4), Meaning("detection", 4, "sigmoid", locations=(10,)))
    ours = task.metrics([(found,) for found, _ in images], [truth for _, truth in images])
    assert 0.1 < ours["ap"] < 0.9
    assert ours == pytest.approx(by_pycocotools(images), abs=1e-9)


def test_a_resampled_ap_is_that_of_the_repeated_images():
    random = np.random.default_rng(0)
    images, times = [random_image(random) for _ in range(30)], random.integers(0, 2, 30) * 2
    repeated = [image for image, count in zip(images, times, strict=True) for _ in range(count)]
    assert MatchedImages(*zip(*images, strict=True)).mean(times) == pytest.approx(by_pycocotools(repeated)["ap"])


@pytest.mark.parametrize("iou_threshold", [0.2, 0.5])
@pytest.mark.parametrize("most", [20, 1000])
def test_suppression_keeps_the_boxes_that_torchvision_keeps(iou_threshold, most):
    random = np.random.default_rng(0)
    found = Found(random_boxes(random, 900), random.integers(0, 3, 900), np.linspace(1, 0.1, 900))
    kept = batched_nms(*map(torch.tensor, (found.corners, found.scores, found.classes)), iou_threshold)
    assert 20 < len(kept) < 900
    assert np.array_equal(non_max_suppression(found, iou_threshold, most).scores, found.scores[kept[:most]])


def crowd(objects, candidates_of_each):
    """A detector's answer for separate objects on a grid, each with many candidates, and their true boxes."""
    starts = np.column_stack(np.divmod(np.arange(objects), 50)) / 50
    corners = np.hstack([starts, starts + 0.015])
    logits = np.linspace(4, 1, objects)[:, None]
    outputs = {"logits": logits, "boxes": corners}
    outputs = {name: each.repeat(candidates_of_each, axis=0)[None].astype(np.float32) for name, each in outputs.items()}
    meaning = Meaning("detection", 1, "sigmoid", locations=(objects * candidates_of_each,), nms=0.5)
    task = make_task(Classes.numbered(1), meaning)
    return task, [task.merge(task.answers(outputs))], TrueBoxes.of(corners, np.zeros(objects, np.int64))


@pytest.mark.parametrize("objects", [200, 700])
def test_every_object_of_a_crowd_is_shown_and_counts_in_ap(objects):
    task, answers, truth = crowd(objects, 50)
    assert len(task.show(answers, topk=1)[0].predictions) == objects
    assert task.metrics(task.decide(answers), [truth])["ap"] == pytest.approx(1)


def test_the_limit_on_boxes_is_not_reached_in_silence(caplog):
    _warn_of_limit.cache_clear()
    task, answers, _ = crowd(2500, 1)
    assert len(task.show(answers, topk=1)[0].predictions) == 2000
    assert "Over 2000 boxes" in caplog.text


@pytest.mark.parametrize("threshold", [0, 0.004, 0.3, 1])
def test_the_boxes_shown_are_those_whose_sigmoid_reaches_the_threshold(threshold):
    logits = np.random.default_rng(0).normal(-4, 3, (1, 200, 3)).astype(np.float32)
    task = make_task(Classes.numbered(3), Meaning("detection", 3, "sigmoid", threshold=threshold, locations=(200,)))
    answers = task.answers({"logits": logits, "boxes": np.tile(np.float32([0, 0, 1, 1]), (1, 200, 1))})
    scores = torch.tensor(logits).sigmoid().flatten().sort(descending=True).values
    shown = [each.score for each in task.show([task.merge(answers)], topk=1)[0].predictions]
    assert shown == pytest.approx(scores[scores >= threshold].tolist(), rel=1e-5)


@pytest.mark.parametrize("source", [(32, 32), (101, 57), (5, 300)])
def test_a_mask_is_the_argmax_of_pytorchs_enlarged_logits(source):
    logits = np.random.default_rng(0).normal(size=(5, 8, 9)).astype(np.float32)
    stretch = PREPROCESSING.model_copy(update={"resize": (32, 32), "keep_ratio": False})
    enlarged = torch.nn.functional.interpolate(torch.tensor(logits[None]), source, mode="bilinear")
    assert np.array_equal(class_map(logits, Framing(source, SPEC, stretch)), enlarged[0].argmax(0))


def test_what_a_crop_hides_is_void():
    crop = PREPROCESSING.model_copy(update={"resize": (32, 32)})
    mask = class_map(np.ones((2, 4, 4), np.float32), Framing((10, 30), SPEC, crop))
    assert mask[0].tolist() == [VOID] * 10 + [0] * 10 + [VOID] * 10


class HeldMask(TrueMask):
    def __init__(self, classes):
        self.classes = classes

    def read(self):
        return self.classes


def test_miou_is_scikit_learns_over_the_labelled_pixels():
    truth, noise = np.random.default_rng(0).integers(VOID, 4, (2, 6, 20, 20)).astype(np.int16)
    predicted = np.where(noise > 1, noise, truth.clip(0))
    task = make_task(Classes.numbered(4), Meaning("segmentation", 4, locations=(20, 20)))
    metrics = task.metrics(task.decide(list(predicted)), [HeldMask(each) for each in truth])
    counted = truth != VOID
    assert metrics["miou"] == pytest.approx(jaccard_score(truth[counted], predicted[counted], average="macro"))
    assert metrics["pixel_accuracy"] == pytest.approx((truth == predicted)[counted].mean())


CHANCES = torch.tensor([0.1, 0.29, 0.31, 0.6, 0.9]).view(1, 1, 1, 5)


@pytest.mark.parametrize(
    ("output", "score", "inside"),
    [
        (CHANCES.logit(), "softmax", None),
        (CHANCES, "none", "sigmoid"),
        (CHANCES, "none", None),
        (torch.cat([1 - CHANCES, CHANCES], 1).log() + 3, "softmax", None),
        (torch.cat([1 - CHANCES, CHANCES], 1), "none", "softmax"),
    ],
)
@pytest.mark.parametrize("threshold", [None, 0, 0.3, 0.8, 1])
def test_a_foreground_is_where_its_score_reaches_the_threshold(output, score, inside, threshold):
    meaning = Meaning("segmentation", output.shape[1], score, inside, threshold, locations=(1, 5))
    task = make_task(Classes.numbered(2), meaning)
    mask = task.merge(task.answers({"logits": output.numpy()}))
    assert np.array_equal(mask, CHANCES[0, 0].ge(0.5 if threshold is None else threshold))


def test_a_segmenter_of_more_classes_has_no_threshold():
    with pytest.raises(UsageError, match="segmenters of two classes"):
        make_task(Classes.numbered(3), Meaning("segmentation", 3, threshold=0.3, locations=(1, 5)))

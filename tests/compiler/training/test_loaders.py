"""What both loaders must do with one recipe."""

import multiprocessing
import os
import signal
import subprocess
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from deploykit import UsageError
from deploykit.common.config.augmentation import PolicyOperation, Step
from deploykit.common.datasets.dataset import Dataset
from tests.compiler.training.stand_ins import loader_for
from tests.support import PREPROCESSING, SPEC, leaves, need

IMAGES = leaves(10).clip(40, 215)
STEPS = PREPROCESSING.model_copy(update={"resize": (32, 32)})
MEAN, STD = (255 * torch.tensor(values).view(3, 1, 1) for values in (STEPS.mean, STEPS.std))


@pytest.fixture(params=["torch", "dali"])
def kind(request):
    if request.param == "dali":
        need("nvidia.dali", "dali")
    return request.param


def loader(kind, store=IMAGES, rank=0, world=1, flags=None, **train):
    data = Dataset(Path("images"), store, range(len(store)), range(len(store)))
    return loader_for(data, "class", SPEC, STEPS, {"train": {"loader": kind, **train}, **(flags or {})}, rank, world)


def augmented(kind, *steps, **options):
    """Pairs of an image's pixels after and before."""
    ((images, labels, _),) = loader(kind, batch_size=10, augment=list(steps), **options).epoch(0)
    return (images * STD + MEAN).round().permute(0, 2, 3, 1).numpy().astype(int), IMAGES[labels].astype(int)


@pytest.mark.parametrize(("last_batch", "sizes"), [("fill", [4, 4, 4]), ("partial", [4, 4, 2]), ("drop", [4, 4])])
def test_unaugmented_batches_are_what_prediction_gives(kind, last_batch, sizes):
    batches = list(loader(kind, batch_size=4, last_batch=last_batch, amp="float16").epoch(0))
    assert [len(images) for images, *_ in batches] == sizes
    for images, labels, _ in batches:
        assert (images.dtype, images.is_contiguous(memory_format=torch.channels_last)) == (torch.float16, True)
        np.testing.assert_allclose(images, STEPS.normalise(IMAGES[labels]), atol=4e-3)


def test_shards_take_other_inputs_and_other_random_draws(kind):
    same = np.stack([IMAGES[0]] * 10)
    (first,), (second,) = (loader(kind, same, rank, 2, batch_size=5, augment=["pad_crop"]).epoch(0) for rank in (0, 1))
    assert sorted([*first.labels, *second.labels]) == list(range(10))
    assert not torch.equal(first.images, second.images)


def test_workers_change_nothing():
    alone, shared = (list(loader("torch", workers=workers, augment=["rand_augment"]).epoch(1)) for workers in (0, 2))
    torch.testing.assert_close(alone, shared)


def test_flip_mirrors(kind):
    after, before = augmented(kind, {"flip": {"p": 1}})
    assert np.array_equal(after, before[:, :, ::-1])


def test_pad_crop_shifts_by_at_most_the_padding(kind):
    shifts = set()
    for after, before in zip(*augmented(kind, {"pad_crop": {"padding": 2}}), strict=True):
        padded = np.pad(before, ((2, 2), (2, 2), (0, 0)))
        (shift,) = [at for at in np.ndindex(5, 5) if np.array_equal(padded[at[0] :, at[1] :][:32, :32], after)]
        shifts.add(shift)
    assert len(shifts) > 3


def test_cutout_blanks_a_square_with_the_mean(kind):
    for after, before in zip(*augmented(kind, {"cutout": {"size": 8}}), strict=True):
        changed = (after != before).any(axis=2)
        assert 9 <= changed.sum() <= 81
        assert np.abs(after[changed] - MEAN.flatten().numpy()).max() <= 1


def test_lighting_shifts_all_pixels_by_one_colour(kind):
    after, before = augmented(kind, "lighting")
    shifts = (after - before).reshape(10, -1, 3)
    assert np.ptp(shifts, axis=1).max() <= 1
    assert 0.5 < np.abs(shifts).mean() < 10


@pytest.mark.parametrize("name", ["color_jitter", "auto_augment", "rand_augment", "random_resized_crop"])
def test_the_other_steps_change_most_images(kind, name):
    after, before = augmented(kind, name)
    assert (np.abs(after - before).mean(axis=(1, 2, 3)) > 1).sum() >= 6


@pytest.mark.parametrize("step", ["random_resized_crop", "efficientnet_crop"])
def test_a_resizing_crop_sees_the_whole_photo_and_keeps_to_its_scale(kind, tmp_path, step):
    ramp = np.broadcast_to(np.arange(200, dtype=np.uint8)[None, :, None], (100, 200, 3))
    Image.fromarray(ramp).save(tmp_path / "a.png")
    train = {"batch_size": 40, "augment": [{step: {"scale": [0.125, 0.125 + 1e-2], "ratio": [1, 1]}}]}
    if kind == "dali" and step == "efficientnet_crop":
        with pytest.raises(UsageError, match="DALI loader lacks efficientnet_crop"):
            loader(kind, **train)
        return
    ((images, *_),) = loader(kind, [tmp_path / "a.png"] * 40, **train).epoch(0)
    columns = (images * STD + MEAN)[:, 0, 0]
    assert ((columns[:, -1] - columns[:, 0] - 50).abs() < 4).all()  # squares of about 50 pixels
    assert (columns.min() < 25, columns.max() > 175) == (True, True)  # beyond the centre crop


@pytest.mark.parametrize(
    ("step", "reference"),
    [
        (["Invert", 1, 0.3], ImageOps.invert),
        (["Solarize", 1, 0.5], lambda image: ImageOps.solarize(image, 128)),
        (["Posterize", 1, 0.25], lambda image: ImageOps.posterize(image, 5)),
        (["Rotate", 1, 0.5], lambda image: image),
        (["Invert", 0, 0.3], lambda image: image),
    ],
)
def test_a_listed_policy_does_what_pillow_does(step, reference):
    after, before = augmented("torch", {"policy": {"sub_policies": [[step]]}})
    assert np.array_equal(after, [reference(Image.fromarray(image.astype(np.uint8))) for image in before])


def test_every_operation_of_a_listed_policy_has_an_effect():
    for name in get_args(PolicyOperation):
        after, before = augmented("torch", {"policy": {"sub_policies": [[[name, 1, 0.8]]]}})
        assert (after != before).any(), name


def test_an_unreadable_file_is_left_out_with_a_warning(kind, photos, tmp_path, caplog):
    files = [photos / "00.jpg", tmp_path / "gone.jpg", photos / "01.jpg"]
    ((_, labels, _),) = loader(kind, files, batch_size=3, augment=["random_resized_crop"]).epoch(0)
    assert (sorted(labels.tolist()), "Left out" in caplog.text) == ([0, 2], True)


def test_the_random_transform_ops_are_the_default_augmentation():
    operators = [{"RandCropImage": {"size": 32, "scale": [0.5, 1]}}, {"RandFlipImage": {"flip_code": 0}}]
    expected = [{"random_resized_crop": {"scale": (0.5, 1)}}, {"flip": {"axes": "vertical"}}]
    assert list(loader("torch", flags={"transform_ops": operators}).steps) == list(map(Step.model_validate, expected))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_worker_outlives_a_stop_signal_from_its_first_moment(number, monkeypatch):
    start_worker = torch.utils.data._utils.worker._worker_loop

    def signalled_at_its_start(*arguments):
        os.kill(os.getpid(), number)
        start_worker(*arguments)

    monkeypatch.setattr(torch.utils.data._utils.worker, "_worker_loop", signalled_at_its_start)
    others = set(multiprocessing.active_children())
    batches = loader("torch", batch_size=1, workers=2).epoch(0)
    first_of_each_worker = [next(batches), next(batches)]
    workers = set(multiprocessing.active_children()) - others
    assert len(workers) == 2
    for worker in workers:
        subprocess.run(["kill", f"-{number}", str(worker.pid)], check=True)  # torch trusts a signal from the parent
    assert len([*first_of_each_worker, *batches]) == len(IMAGES)
    assert not any(worker.is_alive() for worker in workers)

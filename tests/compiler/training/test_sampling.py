import pickle
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from deploykit import DeploykitError, UsageError
from deploykit.common.config.recipes import build_recipe
from deploykit.common.config.training import TrainingSettings
from deploykit.common.core.classes import Classes
from deploykit.common.datasets.dataset import open_dataset
from deploykit.compiler.meaning.prepared import prepare_model
from deploykit.compiler.planning.plan import Given, plan_training
from deploykit.compiler.sources.timm_models import imagenet_classes
from deploykit.compiler.training.data import fitting_data
from deploykit.compiler.training.samplers import Sampler
from tests.compiler.training.conftest import COLOURS
from tests.support import TinyResNet, leaves

LABELS = np.repeat([0, 1, 2, 3], [80, 40, 36, 4])


def epoch(settings, number=0, sizes=(160,), world=1):
    return [Sampler(sizes, LABELS.tolist(), settings, 0, rank, world).batches(number) for rank in range(world)]


@given(st.integers(8, 160), st.integers(1, 4), st.integers(1, 2), st.sampled_from(["fill", "partial", "drop"]))
def test_shards_have_equal_steps_and_share_the_epoch(size, world, batch_size, last_batch):
    shards = epoch(TrainingSettings(batch_size=batch_size, last_batch=last_batch), sizes=(size,), world=world)
    assert len({len(shard) for shard in shards}) == 1
    assert all(len(batch) for shard in shards for batch in shard)
    seen, rest = (
        Counter(int(index) for shard in shards for batch in shard for index in batch),
        size % (world * batch_size),
    )
    repeats = {"drop": 0, "fill": -size % (world * batch_size), "partial": max(0, world - rest) if rest else 0}
    assert len(seen) == size - rest * (last_batch == "drop")
    assert seen.total() - len(seen) == repeats[last_batch]


@pytest.mark.parametrize("sampler", ["random", "stratified", "pk"])
def test_each_epoch_is_reshuffled_and_can_be_replayed(sampler):
    first, again, second = (np.array(epoch(TrainingSettings(sampler=sampler), number, world=2)) for number in (0, 0, 1))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, second)
    assert not np.array_equal(*first)


def test_stratified_batches_have_the_datas_proportions():
    for shard in epoch(TrainingSettings(sampler="stratified", batch_size=40), world=2):
        for batch in shard:
            assert np.abs(np.bincount(LABELS[batch], minlength=4) - [20, 10, 9, 1]).max() <= 1


@pytest.mark.parametrize(("draw", "low", "high"), [("even", 0.2, 0.3), ("size", 0, 0.07)])
def test_pk_batches_hold_p_classes_of_k_each(draw, low, high):
    settings = TrainingSettings(sampler="pk", classes_per_batch=2, batch_size=10, class_draw=draw)
    batches = [LABELS[batch] for number in range(10) for shard in epoch(settings, number, world=2) for batch in shard]
    assert {tuple(Counter(batch).values()) for batch in batches} == {(5, 5)}
    assert low < np.mean(np.array(batches) == 3) < high


def test_mixed_datasets_each_get_their_part_of_every_batch():
    settings = TrainingSettings(batch_size=12, mix=[{"data": "a", "ratio": 0.25}, {"data": "b", "batch_size": 1}])
    batches = [batch for shard in epoch(settings, sizes=(160, 7, 50), world=2) for batch in shard]
    assert {tuple(np.bincount(np.digitize(batch, [160, 167]))) for batch in batches} == {(8, 3, 1)}
    assert set(range(167)) <= set(np.concatenate(batches))


def split(colours, **train):
    recipe = build_recipe(flags={"data": colours, "labels": COLOURS, "train": train})
    plan = plan_training(recipe, Path("runs"), Given(TinyResNet(len(COLOURS))))
    return fitting_data(plan, prepare_model(plan))


def test_folds_are_stratified_disjoint_and_cover_the_data(colours):
    folds = [split(colours, folds=3, fold=fold) for fold in range(3)]
    assert sorted(path for data in folds for path in data.held_out) == sorted(colours.glob("*/*"))
    for data in folds:
        assert not set(data.fit) & set(data.held_out)
        assert set(Counter(data.held_out.labels).values()) <= {4, 5}


def test_a_group_stays_on_one_side_and_one_class_can_be_kept(colours):
    data = split(colours, folds=3, groups=r"(\w+/shot\d+)_", only_class="green")
    fit, held = ({path.name.split("_")[0] for path in part} for part in (data.fit, data.held_out))
    assert (bool(held), fit & held) == (True, set())
    assert {path.parent.name for path in (*data.fit, *data.held_out)} == {"green"}


def test_a_subset_is_stratified_and_seeded(colours):
    first, again = (split(colours, subset=15) for _ in range(2))
    assert Counter(first.fit.labels + first.held_out.labels) == {0: 5, 1: 5, 2: 5}
    assert list(first.fit) == list(again.fit)


def test_datasets_by_name_are_read_by_torchvision(tmp_path, monkeypatch):
    """Small files in the published formats. Only the checksums, which they cannot have, are waived."""
    monkeypatch.setenv("DEPLOYKIT_DATASETS", str(tmp_path))
    for module in (torchvision.datasets.cifar, torchvision.datasets.svhn, torchvision.datasets.utils):
        monkeypatch.setattr(module, "check_integrity", lambda *_, **__: True)
    images = leaves(3)
    rows = images.transpose(0, 3, 1, 2).reshape(3, -1)
    for name, content in {
        "cifar10/cifar-10-batches-py/test_batch": {"data": rows, "labels": [1, 0, 1]},
        "cifar10/cifar-10-batches-py/batches.meta": {"label_names": ["dog", "cat"]},
        "cifar100/cifar-100-python/test": {"data": rows, "fine_labels": [1, 0, 1]},
        "cifar100/cifar-100-python/meta": {"fine_label_names": ["dog", "cat"]},
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(pickle.dumps(content))
    (tmp_path / "svhn").mkdir()
    scipy.io.savemat(tmp_path / "svhn/test_32x32.mat", {"X": images.transpose(1, 2, 3, 0), "y": [[10], [1], [10]]})

    for name in ("cifar10", "cifar100", "svhn"):
        data = open_dataset(
            Path(f"{name}:test"), Classes.numbered(10) if name == "svhn" else Classes(labels=("cat", "dog"))
        )
        assert data.labels == [0, 1, 0]
        assert np.array_equal(list(data), images)
    with pytest.raises(UsageError, match="cifar10:train or cifar10:test"):
        open_dataset(Path("cifar10:val"), None)


def test_imagenet_by_name_reads_torchvisions_layout(tmp_path, monkeypatch):
    monkeypatch.setenv("DEPLOYKIT_DATASETS", str(tmp_path))
    with pytest.raises(DeploykitError, match="put its files in"):
        open_dataset(Path("imagenet:val"), None)
    (tmp_path / "imagenet/val/n01443537").mkdir(parents=True)
    (tmp_path / "imagenet/val/n01443537/a.JPEG").touch()
    torch.save(({"n01443537": ("goldfish",)}, ["n01443537"]), tmp_path / "imagenet/meta.bin")
    assert open_dataset(Path("imagenet:val"), imagenet_classes()).labels == [1]

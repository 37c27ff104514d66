import json

import numpy as np
import pytest
import torch
import yaml

from deploykit import UsageError
from deploykit.common.config.augmentation import Step
from deploykit.common.config.recipes import build_recipe
from deploykit.common.core.inputs import InputSpec
from deploykit.common.core.sampling import Sampling
from deploykit.compiler.meaning.reader import Reader
from deploykit.compiler.training.augment import build_transform
from deploykit.compiler.training.train import run_training
from deploykit.runtime.media.cpu import CpuFrontEnd
from tests.support import PREPROCESSING, SPEC, leaves, write_frames

CLIPS = SPEC.model_copy(update={"frames": 4})


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Clips that brighten, and the same ones backwards. No single frame tells them apart."""
    root = tmp_path_factory.mktemp("fades")
    for number, scene in enumerate(leaves(30, spec=InputSpec(height=16, width=16))):
        frames = [(scene * share).astype(np.uint8) for share in np.linspace(0.1, 1, 8)]
        for name, clip in {"in": frames, "out": frames[::-1]}.items():
            write_frames(root / ("train" if number < 20 else "val") / name / f"{number}.mp4", clip)
    fields = {"model": "tsm:cifar_resnet20", "num_classes": 2, "input_size": 16, "resize": 16, "data": "train"}
    fields |= {"mean": [0.3] * 3, "std": [0.25] * 3}
    fields |= {"sampling": {"segments": 4}, "device": "cpu", "train": {"epochs": 8, "eval_every": 4, "lr": 3e-3}}
    (root / "job.yaml").write_text(yaml.safe_dump(fields))
    return root / "job.yaml"


def test_folders_of_clips_train_calibrate_and_evaluate(job, cli):
    assert cli("train", job).status == 0
    data = ("--data", job.parent / "train", "--set", "calibration.images=8")
    assert cli("export", "--checkpoint", "runs/job/best.pt", "--quant", "ptq", *data).status == 0
    assert json.loads(cli("eval", job.parent / "val", "--json").out)["top1"] >= 0.9


def test_the_dali_loader_refuses_clips_by_name(job, tmp_path):
    with pytest.raises(UsageError, match="DALI loader lacks clips"):
        run_training(build_recipe(job, {}, ["train.loader=dali", f"train.out={tmp_path}"]), resume=False)


def test_training_draws_any_frame_of_each_segment_and_the_same_for_the_same_seed():
    video = np.arange(12, dtype=np.uint8).reshape(-1, 1, 1, 1) * np.ones((36, 36, 3), np.uint8)
    reader = Reader(CpuFrontEnd(CLIPS, PREPROCESSING, Sampling(segments=4)))
    draws = np.array([reader.draw(video, seed, whole=False)[:, 0, 0, 0] for seed in [*range(30), 0]])
    assert [set(column) for column in draws.T.tolist()] == [{0, 1, 2}, {3, 4, 5}, {6, 7, 8}, {9, 10, 11}]
    assert draws[0].tolist() == draws[-1].tolist()


@pytest.mark.parametrize("name", [name for name in Step.model_fields if name not in ("iou_crop", "zoom_out")])
def test_every_frame_of_a_clip_gets_the_change_that_an_image_would(name):
    arguments = (
        {"sub_policies": [[["Rotate", 1, 0.9], ["TranslateX", 1, 0.7], ["Cutout", 1, 1]]]} if name == "policy" else {}
    )
    transform = build_transform([Step.model_validate({name: arguments})], CLIPS, PREPROCESSING)
    frames, changed = torch.tensor(leaves(4)).permute(0, 3, 1, 2), []
    for part in (frames, *frames):
        torch.manual_seed(3)
        changed.append(transform(part))
    assert (changed[0].int() - torch.stack(changed[1:])).abs().max() <= 1

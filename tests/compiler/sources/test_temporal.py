import json

import numpy as np
import onnx
import pytest
import torch
import torchvision
from PIL import Image
from torch import nn

import deploykit
from deploykit import ModelError, Predictor, UsageError
from deploykit.common.bundle.reader import Bundle
from deploykit.common.config.recipes import build_recipe
from deploykit.common.core.sampling import Sampling
from deploykit.common.host.machine import Device
from deploykit.compiler.sources.loading import load_model
from deploykit.compiler.sources.temporal import Shift
from deploykit.runtime.engines.tensorrt import TensorRtRtxRuntime
from tests.support import all_frames, need, write_video

SMALL = {"input_size": 32, "resize": 32, "max_batch": 2, "device": "cpu", "allow_random_weights": True}
QUICK = ["calibration.generated_images=4", "calibration.held_out=2", "train.steps=2", "train.batch_size=2"]


class AuthorsShift(nn.Module):
    """The paper's definition, frame by frame, around a convolution that is called `net` as in their checkpoints."""

    def __init__(self, net, frames):
        super().__init__()
        self.net, self.frames = net, frames

    def forward(self, x):
        eighth, shifted = x.shape[1] // 8, x.clone()
        for row in range(len(x)):
            time = row % self.frames
            shifted[row, :eighth] = x[row + 1, :eighth] if time < self.frames - 1 else 0
            shifted[row, eighth : 2 * eighth] = x[row - 1, eighth : 2 * eighth] if time else 0
        return self.net(shifted)


class AuthorsModel(nn.Module):
    def __init__(self, name, frames=8, shift=True):
        super().__init__()
        self.base_model = torchvision.models.get_model(name)
        self.new_fc, self.base_model.fc = nn.Linear(self.base_model.fc.in_features, 400), nn.Dropout()
        for stage in (getattr(self.base_model, f"layer{number}") for number in range(1, 5) if shift):
            for block in stage[:: 2 if name == "resnet101" else 1]:
                block.conv1 = AuthorsShift(block.conv1, frames)

    def forward(self, frames):
        return self.new_fc(self.base_model(frames)).mean(0)

    def save(self, path):
        torch.save({"epoch": 50, "state_dict": nn.DataParallel(self).state_dict()}, path)
        return path


def small_r2plus1d():
    video = torchvision.models.video.resnet
    return video.VideoResNet(video.BasicBlock, [video.Conv2Plus1D] * 4, [1, 1, 1, 1], video.R2Plus1dStem, 5)


def assert_matches(bundle, path, expected, indices):
    with Predictor(bundle, device="cpu") as predictor:
        result = predictor.predict(path, topk=400)
    assert result.frames == indices
    ours = np.log([entry.score for entry in sorted(result.predictions, key=lambda entry: entry.index)])
    theirs = expected.log().numpy()
    assert np.abs(ours - theirs).max() < 0.02 * theirs.std()


def test_the_shift_moves_an_eighth_each_way_and_never_between_clips():
    x = torch.randn(6, 16, 2, 2)
    assert torch.equal(Shift(3, 8)(None, (x,)), AuthorsShift(nn.Identity(), 3)(x))


@pytest.mark.parametrize(("kind", "name"), [("tsm", "resnet50"), ("tsm", "resnet101"), ("tsn", "resnet50")])
def test_the_kinetics_recipes_read_the_authors_key_layout(tmp_path, kind, name):
    theirs = AuthorsModel(name, shift=kind == "tsm").eval()
    flags = {"checkpoint": theirs.save(tmp_path / "a.pth"), "model": f"{kind}:torchvision:{name}"}
    ours, frames = load_model(build_recipe(f"kinetics400-{kind}-resnet50", flags)), torch.randn(8, 3, 32, 32)
    assert ours.classes.labels[:2] == ("abseiling", "air drumming")
    with torch.no_grad():
        expected = theirs(frames)
        torch.testing.assert_close(ours.module(frames[None])[0], expected, rtol=1e-3, atol=1e-3 * expected.std())


def test_a_tsm_checkpoint_is_not_taken_for_a_tsn(tmp_path):
    flags = {"checkpoint": AuthorsModel("resnet18").save(tmp_path / "a.pth"), "model": "tsn:torchvision:resnet18"}
    with pytest.raises(ModelError, match=r"conv1\.net"):
        load_model(build_recipe("kinetics400-tsn-resnet50", flags))


def test_tsm_needs_a_resnet():
    with pytest.raises(UsageError, match="needs a ResNet"):
        load_model(build_recipe(flags={"model": "tsm:test_vit", "pretrained": False}))


def test_a_float_tsm_bundle_matches_pytorch_on_real_clips(shared, tmp_path):
    torch.manual_seed(0)
    theirs = AuthorsModel("resnet18").eval()
    bundle = deploykit.export(
        "tsm:torchvision:resnet18",
        recipe="kinetics400-tsm-resnet50",
        checkpoint=theirs.save(tmp_path / "a.pth"),
        input_size=112,
        resize=128,
        out=tmp_path / "b",
    )
    transform = torchvision.models.ResNet18_Weights.DEFAULT.transforms(crop_size=112, resize_size=128)
    for name in ("k400/YABnJL_bDzw.mp4", "hmdb51/golf.avi", "ucf11/v_biking_01_01.mpg"):
        frames = all_frames(shared / "video-clips" / name)
        indices = tuple(int(len(frames) / 8 * (segment + 0.5)) for segment in range(8))
        with torch.no_grad():
            expected = theirs(torch.stack([transform(Image.fromarray(frames[index])) for index in indices])).softmax(0)
        assert_matches(bundle, shared / "video-clips" / name, expected, indices)


def test_a_float_r2plus1d_bundle_matches_pytorch_on_real_clips(shared, tmp_path):
    torch.manual_seed(0)
    theirs = torchvision.models.video.r2plus1d_18().eval()
    nn.init.normal_(theirs.fc.weight, std=1)
    torch.save(theirs.state_dict(), tmp_path / "a.pth")
    bundle = deploykit.export(
        recipe="kinetics400-r2plus1d18",
        checkpoint=tmp_path / "a.pth",
        sampling={"clips": 1, "frames_per_segment": 3},
        out=tmp_path / "b",
    )
    assert Bundle.open(bundle).manifest.sampling == Sampling(segments=1, frames_per_segment=3, stride=2)
    transform = torchvision.models.video.R2Plus1D_18_Weights.DEFAULT.transforms()
    for name in ("k400/YABnJL_bDzw.mp4", "hmdb51/golf.avi"):
        frames = all_frames(shared / "video-clips" / name)
        indices = tuple(range((len(frames) - 4) // 2, len(frames), 2)[:3])
        with torch.no_grad():
            clip = transform(torch.tensor(np.array([frames[index] for index in indices])).permute(0, 3, 1, 2))
            assert_matches(bundle, shared / "video-clips" / name, theirs(clip[None])[0].softmax(0), indices)


def hugging_face(folder, family):
    need("transformers", "hf")
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    patches = {"tubelet_size": [2, 16, 16]} if family == "Vivit" else {}
    config = getattr(transformers, f"{family}Config")(image_size=32, num_frames=4, num_labels=5, **sizes, **patches)
    model = getattr(transformers, f"{family}ForVideoClassification")(config).eval()
    kind = transformers.VivitImageProcessor if family == "Vivit" else transformers.VideoMAEImageProcessor
    processor = kind(size={"shortest_edge": 36}, crop_size={"height": 32, "width": 32})
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


@pytest.mark.parametrize("family", ["VideoMAE", "Timesformer", "Vivit"])
def test_a_hugging_face_bundle_matches_its_model_and_processor(tmp_path, family):
    model, processor = hugging_face(tmp_path / "hf", family)
    path, indices = write_video(tmp_path / "a.mp4"), (7, 22, 37, 52)
    with torch.no_grad():
        expected = model(**processor([all_frames(path)[index] for index in indices], return_tensors="pt")).logits
    assert_matches(deploykit.export(f"hf:{tmp_path / 'hf'}", out=tmp_path / "b"), path, expected[0].softmax(0), indices)


@pytest.fixture(scope="module", params=["tsm", "3d", "hf"])
def int8_clips(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    torch.manual_seed(0)
    if request.param == "hf":
        hugging_face(folder / "hf", "VideoMAE")
        model, fields = f"hf:{folder / 'hf'}", {"max_batch": 2, "device": "cpu"}
    elif request.param == "3d":
        model, fields = (
            small_r2plus1d(),
            SMALL | {"clip_axes": "cthw", "mean": [0.4] * 3, "std": [0.2] * 3, "layout": "float_nchw"},
        )
    else:
        model, fields = "tsm:resnet10t", SMALL | {"pretrained": False, "num_classes": 5}
    return deploykit.export(model, quant="pact", set=[*QUICK, "sampling.segments=4"], out=folder / "bundle", **fields)


def test_every_family_goes_through_pact_and_every_cpu_runtime(int8_clips, tmp_path):
    short, results = write_video(tmp_path / "short.mp4", count=2), {}
    for runtime in ("torchscript", "openvino", "onnxruntime"):
        with Predictor(int8_clips, runtime=runtime, device="cpu") as predictor:
            result = predictor.predict(short)
        assert (result.frames, predictor.precision) == ((0, 0, 1, 1), "float32" if runtime == "torchscript" else "int8")
        results[runtime] = {entry.index: entry.score for entry in result.predictions}
    assert results["openvino"] == pytest.approx(results["torchscript"], abs=0.02)
    assert results["onnxruntime"] == pytest.approx(results["torchscript"], abs=0.02)
    assert {node.domain for node in onnx.load(int8_clips / "cpu.onnx").graph.node} == {""}


def test_every_family_builds_for_tensorrt(int8_clips, caplog):
    need("tensorrt_rtx", "tensorrt-rtx")
    assert TensorRtRtxRuntime.compile(Bundle.open(int8_clips).graph("gpu"), Device("cuda")).layers["int8"] >= 7
    assert "TensorRT:" not in caplog.text


def test_a_photo_is_a_still_clip_and_the_command_says_so(int8_clips, photos, cli):
    run = cli("predict", photos / "00.jpg", "-b", int8_clips, "--format", "jsonl", "--device", "cpu")
    assert len(json.loads(run.out)["predictions"]) == 5
    assert "nothing moves" in run.err

import json
import math
import sys
import types

import pytest
import timm
import torch
from PIL import Image

import deploykit
from deploykit import ModelError, Predictor, UsageError
from deploykit.common.bundle.reader import Bundle
from deploykit.common.config.recipes import build_recipe
from deploykit.compiler.sources import timm_models
from deploykit.compiler.sources.cifar import CifarResNet
from deploykit.compiler.sources.loading import load_model
from deploykit.compiler.sources.timm_models import is_known
from tests.support import TinyResNet, need, photo

NET = """
import torch
from {helper} import pool

class Net(torch.nn.Module):
    def __init__(self, width, num_classes=2):
        super().__init__()
        self.conv, self.head = torch.nn.Conv2d(3, width, 3), torch.nn.Linear(width, num_classes)

    def forward(self, x):
        features = pool(self.conv(x))
        return {{"features": features, "logits": self.head(features)}}

def broken():
    return 1 / 0
"""
INPUT = ["--input-size", 16, 16, "--mean", 0.5, 0.5, 0.5, "--std", 0.2, 0.2, 0.2]


@pytest.fixture
def code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder, helper in (("scripts", "my_pooling"), ("my_package", ".my_pooling")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "net.py").write_text(NET.format(helper=helper))
        (tmp_path / folder / "my_pooling.py").write_text("def pool(x): return x.mean((2, 3))")
    (tmp_path / "my_package/__init__.py").touch()


def loaded(model, **flags):
    return load_model(build_recipe(flags={"model": model, **flags}))


@pytest.mark.usefixtures("code")
@pytest.mark.parametrize("model", ["scripts/net.py:Net", "my_package/net.py:Net", "my_package.net:Net"])
def test_a_factory_gets_its_arguments_and_its_neighbours(model):
    assert loaded(model, model_args={"width": 5}, num_classes=3).module.head.weight.shape == (3, 5)


@pytest.mark.parametrize("helper", [".pooling", "..parts.pooling", "...project.parts.pooling", "project.parts.pooling"])
def test_a_file_in_folders_that_are_no_packages_imports_its_relatives(tmp_path, helper):
    folder = tmp_path / "project/parts"
    folder.mkdir(parents=True)
    (folder / "net.py").write_text(NET.format(helper=helper))
    (folder / "pooling.py").write_text("def pool(x): return x.mean((2, 3))")
    assert loaded(f"{folder}/net.py:Net", model_args={"width": 5}).module.head.in_features == 5


def test_packages_of_one_name_are_kept_apart(tmp_path):
    for width in (3, 4):
        (folder := tmp_path / f"{width}/twin").mkdir(parents=True)
        (folder / "__init__.py").write_text(f"WIDTH = {width}")
        (folder / "net.py").write_text("import torch\nfrom . import WIDTH\ndef net(): return torch.nn.Linear(1, WIDTH)")
        assert loaded(f"{folder}/net.py:net").module.out_features == width


@pytest.mark.parametrize("lost", ["its module", "its name"])
def test_a_whole_pickled_model_gives_its_weights_without_its_class(tmp_path, monkeypatch, lost):
    script = types.ModuleType("training_script")
    script.Lost = type("Lost", (TinyResNet,), {"__module__": script.__name__})
    monkeypatch.setitem(sys.modules, script.__name__, script)
    theirs = script.Lost()
    torch.save(theirs, tmp_path / "whole.pt")
    del script.Lost
    if lost == "its module":
        monkeypatch.delitem(sys.modules, script.__name__)
    ours = loaded("tests.support:TinyResNet", checkpoint=tmp_path / "whole.pt", allow_pickle=True)
    torch.testing.assert_close(ours.module.state_dict(), theirs.state_dict())


@pytest.mark.usefixtures("code")
def test_a_users_class_exports_once_its_preprocessing_is_given(cli, tmp_path):
    torch.save(loaded("scripts/net.py:Net", model_args={"width": 4}).module.state_dict(), "a.pth")
    (tmp_path / "labels.txt").write_text("no\nyes\n")
    command = ["export", "scripts/net.py:Net", "--set", "model_args.width=4", "--checkpoint", "a.pth"]
    asked = cli(*command)
    assert asked.status == 2
    assert "give --input-size H W, --mean R G B, --std R G B" in asked.err
    assert cli(*command, *INPUT, "--labels", "labels.txt").status == 0
    assert Bundle.open("bundle").manifest.classes.labels == ("no", "yes")
    assert str(tmp_path) not in (tmp_path / "bundle/manifest.json").read_text()


@pytest.mark.usefixtures("code")
@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        ("scripts/net.py:Net", UsageError, "missing a required argument: 'width'.*model_args"),
        ("scripts/net.py:Nett", UsageError, "did you mean 'Net'"),
        ("scripts/gone.py:Net", UsageError, "no model file"),
        ("gone.net:Net", UsageError, "no module 'gone.net'"),
        ("scripts/net.py:broken", ModelError, r"net.py, line 15 \(`return 1 / 0`\)"),
        ("cifar_resnet20", ModelError, "97 tensors of cifar_resnet20 would stay random"),
    ],
)
def test_a_wrong_source_is_named(model, error, message):
    with pytest.raises(error, match=message):
        loaded(model)


def test_pretrained_weights_can_be_filtered_like_a_checkpoint():
    with pytest.raises(ModelError, match="num_classes=1000"):
        loaded("resnet18.a1_in1k", num_classes=10)
    model = loaded("resnet18.a1_in1k", num_classes=10, ignore="^fc", allow_random_weights=True)
    assert (model.origin.random_weights, model.classes) == (("fc.weight", "fc.bias"), None)
    assert torch.equal(model.module.conv1.weight, timm.create_model("resnet18.a1_in1k", pretrained=True).conv1.weight)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [({"pred_boxes": (5, 4)}, "A detector must give boxes of shape"), ({"out": (3, 8)}, r"shape \(2, 3, 8\)")],
)
def test_an_output_that_fits_no_task_is_refused(shapes, message):
    class Model(torch.nn.Module):
        def forward(self, x):
            return {name: x.flatten(1)[:, : math.prod(shape)].unflatten(1, shape) for name, shape in shapes.items()}

    with pytest.raises(ModelError, match=message):
        deploykit.export(Model(), input_size=32, mean=(0, 0, 0), std=(1, 1, 1))


@pytest.mark.parametrize(("depth", "millions"), [(20, 0.27), (32, 0.46), (44, 0.66), (56, 0.85)])
def test_cifar_resnets_have_their_published_sizes(depth, millions):
    assert round(sum(tensor.numel() for tensor in CifarResNet(depth).parameters()) / 1e6, 2) == millions


def test_a_strangers_resnet20_scores_what_its_author_published(cli, shared):
    checkpoint = shared / "cifar10/resnet20-12fca82f.th"
    assert cli("export", "--recipe", "cifar10-resnet20", "--checkpoint", checkpoint, "--allow-pickle").status == 0
    run = cli("eval", shared / "cifar10/test.npz", "--runtime", "openvino", "--device", "cpu", "--json")
    assert json.loads(run.out)["top1"] == 0.9173


@pytest.mark.parametrize("name", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_hugging_face_models_give_the_classes_of_their_own_pipeline(shared, tmp_path, name):
    need("transformers", "hf")
    from transformers import pipeline

    files = sorted((shared / "imagenet-val50").glob("*.JPEG"))[:10]
    with Predictor(deploykit.export(f"hf:{name}", out=tmp_path / "bundle"), device="cpu") as predictor:
        ours = [result.predictions[0] for result in predictor.predict_many(files)]
    theirs = [row[0] for row in pipeline("image-classification", name, device="cpu")(list(map(Image.open, files)))]
    assert [best.label for best in ours] == [best["label"] for best in theirs]
    assert [best.score for best in ours] == pytest.approx([best["score"] for best in theirs], abs=0.03)


def test_a_saved_hugging_face_folder_and_its_weights_file_both_load(tmp_path):
    need("transformers", "hf")
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.ViTConfig(**sizes, image_size=32, id2label={0: "no", 1: "yes"})
    saved = transformers.ViTForImageClassification(config)
    saved.save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}, image_mean=[0.1, 0.2, 0.3]).save_pretrained(
        tmp_path
    )
    for flags in ({}, {"checkpoint": tmp_path / "model.safetensors"}):
        model = loaded(f"hf:{tmp_path}", **flags)
        torch.testing.assert_close(model.module.state_dict(), saved.state_dict())
        assert (model.classes.labels, model.settings["mean"]) == (("no", "yes"), pytest.approx([0.1, 0.2, 0.3]))

    transformers.ViTModel(config).save_pretrained(tmp_path)
    assert loaded(f"hf:{tmp_path}").is_headless
    assert loaded(f"hf:{tmp_path}", ignore=["layernorm.*"], allow_random_weights=True).is_headless
    with pytest.raises(ModelError, match=r"would stay random \(classifier.weight"):
        loaded(f"hf:{tmp_path}", num_classes=2)


def test_a_class_count_among_the_arguments_never_brings_a_random_head():
    fitting = loaded("resnet18.a1_in1k", model_args={"num_classes": 1000, "global_pool": "avg"})
    assert fitting.origin.random_weights == ()
    with pytest.raises(ModelError, match="num_classes=1000"):
        loaded("resnet18.a1_in1k", model_args={"num_classes": 5})


def test_timms_old_names_and_its_hub_prefix_load():
    old, current = next((old, new) for old, new in timm.models.get_deprecated_models().items() if "resnet18" in old)
    model = loaded(old, pretrained=False, allow_random_weights=True)
    assert f"resnet18.{model.module.pretrained_cfg['tag']}" == current
    assert all(is_known(name) for name, new in timm.models.get_deprecated_models().items() if new)
    by_hub, by_name = loaded("hf-hub:timm/resnet18.a1_in1k"), loaded("resnet18.a1_in1k")
    assert by_hub.origin.weights_sha256 == by_name.origin.weights_sha256
    assert (by_hub.settings["resize"], by_hub.classes) == ((235, 235), by_name.classes)


def test_the_users_overlay_wins_over_weights_that_are_in_the_cache(tmp_path, monkeypatch):
    cached, own = (timm.create_model("test_resnet").state_dict() for _ in range(2))
    torch.save(cached, tmp_path / "cached.pth")
    torch.save(own, tmp_path / "own.pth")
    monkeypatch.setattr(timm_models, "try_to_load_from_cache", lambda *_: str(tmp_path / "cached.pth"))
    torch.testing.assert_close(loaded("test_resnet").module.state_dict(), cached)
    arguments = {"pretrained_cfg_overlay": {"file": str(tmp_path / "own.pth")}}
    torch.testing.assert_close(loaded("test_resnet", model_args=arguments).module.state_dict(), own)


def test_the_input_size_follows_img_size():
    model = loaded("test_vit", pretrained=False, allow_random_weights=True, model_args={"img_size": 64})
    assert model.settings["input_size"] == (64, 64)
    assert load_model(build_recipe(), model.module).settings["input_size"] == (64, 64)


@pytest.mark.parametrize("scheme", ["local-dir", "hf"])
def test_a_folder_that_timm_saved_brings_its_labels_and_its_border(tmp_path, photos, scheme):
    need("transformers", "hf")
    saved = timm.create_model("test_resnet", num_classes=3).eval()
    saved.pretrained_cfg |= {"crop_mode": "border", "crop_pct": 0.9, "input_size": (3, 48, 48), "mean": (0.2, 0.5, 0.7)}
    names = {"1": "b", "0": "a", "2": "c"} if scheme == "local-dir" else ["a", "b", "c"]
    timm.models._hub.save_for_hf(saved, tmp_path / "saved", model_config={"label_names": names})
    bundle = deploykit.export(f"{scheme}:{tmp_path / 'saved'}", val=photos, out=tmp_path / "b", device="cpu")

    transform = timm.data.create_transform(**timm.data.resolve_data_config(saved.pretrained_cfg))
    with Predictor(bundle, device="cpu") as predictor:
        assert predictor.labels == ("a", "b", "c")
        for size in ((200, 61), (33, 90)):
            image = photo().resize(size)
            scores = {entry.index: entry.score for entry in predictor.predict(image).predictions}
            expected = saved(transform(image)[None]).softmax(1)[0].tolist()
            assert [scores[index] for index in range(3)] == pytest.approx(expected, abs=1e-3)
    assert Bundle.open(bundle).manifest.checks[0].error < 0.5


def test_a_hugging_face_revision_is_asked_for(tmp_path, monkeypatch):
    """In a cache that holds one commit, with no network to fall back on."""
    need("transformers", "hf")
    import huggingface_hub
    import transformers

    commit = "c" * 40
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], id2label={0: "no", 1: "yes"})
    folder = tmp_path / "models--someone--tiny/snapshots" / commit
    transformers.ResNetForImageClassification(config).save_pretrained(folder)
    transformers.ConvNextImageProcessor().save_pretrained(folder)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert loaded(f"hf:someone/tiny@{commit}").classes.labels == ("no", "yes")
    with pytest.raises(ModelError, match="Cannot load someone/tiny"):
        loaded("hf:someone/tiny")


def test_a_video_processor_gives_its_settings(tmp_path):
    need("transformers", "hf")
    import transformers

    sizes = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "num_pooler_layers": 1}
    predictor = {"pred_hidden_size": 24, "pred_num_hidden_layers": 1, "pred_num_attention_heads": 2}
    config = transformers.VJEPA2Config(crop_size=32, frames_per_clip=4, **sizes, **predictor)
    transformers.VJEPA2ForVideoClassification(config).save_pretrained(tmp_path)
    transformers.VJEPA2VideoProcessor(crop_size=32, image_mean=[0.1, 0.2, 0.3]).save_pretrained(tmp_path)
    model = loaded(f"hf:{tmp_path}")
    assert (model.settings["input_size"], model.settings["resize"]) == ((32, 32), (36, 36))
    assert model.settings["mean"] == pytest.approx([0.1, 0.2, 0.3])
    assert model.sampling.frames == 4

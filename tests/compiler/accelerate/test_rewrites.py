"""Each rewrite against an independent result, on real architectures with random weights."""

import numpy as np
import pytest
import timm
import torch
import torchvision
from sklearn.linear_model import Ridge
from torch import nn

import deploykit
from deploykit import ModelError
from deploykit.common.config.recipes import build_recipe
from deploykit.compiler.accelerate import heads
from deploykit.compiler.accelerate.rewrites import Candidate, cut, resized, size_at
from deploykit.compiler.accelerate.trials import arithmetic_of
from deploykit.compiler.meaning.prepared import prepare_model
from deploykit.compiler.planning.plan import Given, plan_export
from tests import shapes
from tests.support import leaves, need, tiny_model

INPUT = {"input_size": (64, 64), "resize": 64, "interpolation": "bilinear", "mean": [0.5] * 3, "std": [0.25] * 3}


def prepared(module, **flags):
    return prepare_model(plan_export(build_recipe(flags=INPUT | flags), Given(module.eval())))


def smaller(model, side):
    return resized(Candidate.of(model), side, side).model


def pixels_for(model):
    return torch.tensor(leaves(2, spec=model.spec))


def timm_vit():
    return timm.create_model("vit_tiny_patch16_224", img_size=64, patch_size=8, depth=2, num_classes=5)


def hf_vit():
    need("transformers", "hf")
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    return ViTForImageClassification(ViTConfig(image_size=64, patch_size=8, num_labels=5, **sizes))


def torchvision_vit():
    return torchvision.models.VisionTransformer(64, 8, 2, 2, 16, 32, num_classes=5)


@torch.no_grad()
def test_a_smaller_transformer_computes_what_timms_own_resizing_does():
    module = timm_vit()
    model = prepared(module)
    small = smaller(model, 48)
    module.set_input_size((48, 48))
    pixels = pixels_for(small)
    expected = module(torch.tensor(small.preprocessing.normalise(pixels.numpy())))
    torch.testing.assert_close(small.network(pixels), expected, atol=1e-4, rtol=1e-4)
    assert model.network(pixels_for(model)).shape == (2, 5)  # the user's model is left as it was


@pytest.mark.parametrize("make", [hf_vit, torchvision_vit, tiny_model])
def test_other_libraries_models_take_a_smaller_input_too(make):
    model = prepared(make())
    small = smaller(model, 32)
    assert small.spec.height == 32
    assert small.network(pixels_for(small)).isfinite().all()


def test_the_models_own_size_is_tried_and_a_model_that_sees_the_edges_still_does():
    model = prepared(tiny_model(), input_size=(299, 299), resize=299)
    assert size_at(Candidate.of(model), 1, model.spec) == (299, 299)
    assert smaller(model, 128).preprocessing.resize == (128, 128)
    assert smaller(prepared(tiny_model(), resize=66), 34).preprocessing.resize == (40, 40)


def test_a_model_that_passes_an_expanded_parameter_on_is_surveyed():
    module = timm.create_model("vit_tiny_patch16_224", img_size=64, depth=2, class_token=False, global_pool="map")
    assert list(arithmetic_of(Candidate.of(prepared(module)))) == ["blocks.0", "blocks.1"]


def test_a_model_of_one_size_is_refused_with_the_reason():
    model = prepared(nn.Sequential(nn.Conv2d(3, 2, 3, 2, 1), nn.Flatten(), nn.Linear(2 * 32 * 32, 5)))
    with pytest.raises(ModelError, match="shapes cannot be multiplied"):
        smaller(model, 32)


def test_the_survey_finds_a_resnets_blocks_and_their_arithmetic():
    found = arithmetic_of(Candidate.of(prepared(torchvision.models.resnet18())))
    assert list(found) == [f"layer{n}.{m}" for n in (1, 2, 3, 4) for m in (0, 1)]
    assert found["layer1.1"] - found["layer1.0"] == 2 * (2 * 16 * 16 * 64 * 64 * 9)


@torch.no_grad()
def test_a_cut_network_gives_its_heads_answer_and_runs_no_later_block():
    module, head = tiny_model(), nn.Linear(16, 10)
    model = prepared(module)
    model.network.model.block2.register_forward_pre_hook(lambda *_: pytest.fail("it ran"))
    pixels = pixels_for(model)
    expected = head(
        module.block1(module.stem(torch.tensor(model.preprocessing.normalise(pixels.numpy())))).mean((2, 3))
    )
    torch.testing.assert_close(cut(Candidate.of(model), "block1", head).network(pixels), expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_an_onnx_file_can_be_cut_too(tmp_path):
    module = tiny_model()
    torch.onnx.export(module, (torch.zeros(1, 3, 64, 64),), tmp_path / "m.onnx", verbose=False)
    candidate = Candidate.of(prepared(deploykit.load_graph(tmp_path / "m.onnx")))
    pixels = pixels_for(candidate.model)
    after_the_stem = next(name for name in arithmetic_of(candidate) if "pool" in name.lower())
    expected = module.stem(torch.tensor(candidate.model.preprocessing.normalise(pixels.numpy()))).mean((2, 3))
    torch.testing.assert_close(
        cut(candidate, after_the_stem, nn.Identity()).network(pixels), expected, atol=1e-4, rtol=0
    )


class Yolox(nn.Module):
    """Every cell of the three levels holds a box of its own size at its own corner."""

    def __init__(self):
        super().__init__()
        self.levels = nn.ModuleList(nn.Conv2d(3, 8, stride, stride) for stride in (8, 16, 32))

    def forward(self, images):
        rows = torch.cat([level(images).flatten(2) for level in self.levels], dim=2).transpose(1, 2)
        return torch.cat([0 * rows[..., :4], rows[..., 4:].sigmoid()], dim=2)


@torch.no_grad()
def test_a_smaller_detector_decodes_its_boxes_on_its_own_grid():
    small = smaller(prepared(Yolox(), box_layout="yolox", labels=["a", "b", "c"]), 32)
    _, boxes = small.network(pixels_for(small))
    assert small.task.outputs[1].shape == boxes.shape[1:] == (16 + 4 + 1, 4)
    assert (32 * boxes[0, 5]).tolist() == [4, 4, 12, 12]  # around the corner of the cell in row 1 and column 1


@torch.no_grad()
def test_a_smaller_segmenter_gives_the_full_models_grid():
    model = prepared(shapes.colour_segmenter(), labels=shapes.MASK_NAMES)
    both = [
        each.network(each.reader.graph_input(each.reader.read(shapes.scene(0)[0])[0][None]))
        for each in (model, smaller(model, 48))
    ]
    assert both[0].shape == both[1].shape
    assert (both[0].argmax(1) == both[1].argmax(1)).float().mean() > 0.95


def test_novelty_is_high_off_the_examples_directions_and_for_strangers_on_them():
    torch.manual_seed(0)
    basis = torch.randn(8, 64)
    examples, more = (torch.randn(count, 8) @ basis + 0.05 * torch.randn(count, 64) for count in (300, 100))
    strangers = (torch.randn(40, 8) * 0.2 + 3) @ basis
    novelty = heads.Novelty(examples, strangers[:20])
    usual = novelty(more).quantile(0.97)
    assert (novelty(torch.randn(50, 64)) > usual).all()
    assert (novelty(strangers[20:]) > usual).all()


def test_a_refitted_head_is_scikit_learns(monkeypatch):
    monkeypatch.setattr(heads, "_PENALTIES", (0.1,))
    random = np.random.default_rng(0)
    features = random.normal(2, [1, 2, 3, 4] * 10, (30, 40))
    wanted = features[:, :3] + random.normal(size=(30, 3))
    head = heads.fit_head(torch.tensor(features), torch.tensor(wanted))

    spread = features.std(axis=0, ddof=1)
    standard = (features - features.mean(axis=0)) / (spread + 0.1 * spread.mean())
    ridge = Ridge(alpha=0.1 * (standard**2).sum() / 30)
    fitted = head(torch.tensor(features).float()).detach()
    np.testing.assert_allclose(fitted, ridge.fit(standard, wanted).predict(standard), atol=1e-3)

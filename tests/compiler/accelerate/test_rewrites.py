"""Each rewrite against an independent result, on real architectures with random weights."""

import numpy as np
import pytest
import timm
import torch
import torchvision
from sklearn.linear_model import Ridge
from torch import nn

from deploykit import ModelError
from deploykit.common.config.recipes import build_recipe
from deploykit.compiler.accelerate import heads
from deploykit.compiler.accelerate.blocks import least_useful, survey
from deploykit.compiler.accelerate.candidates import Candidate, rewritten, smaller
from deploykit.compiler.meaning.prepared import prepare_model
from deploykit.compiler.planning.plan import Given, plan_export
from tests.support import leaves, need, tiny_model

INPUT = {"input_size": (64, 64), "resize": 64, "interpolation": "bilinear", "mean": [0.5] * 3, "std": [0.25] * 3}


def prepared(module):
    return prepare_model(plan_export(build_recipe(flags=INPUT), Given(module.eval())))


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
    small = rewritten(model, smaller(model, 0.75))
    module.set_input_size((48, 48))
    pixels = pixels_for(small)
    expected = module(torch.tensor(small.preprocessing.normalise(pixels.numpy())))
    torch.testing.assert_close(small.network(pixels), expected, atol=1e-4, rtol=1e-4)
    assert model.network(pixels_for(model)).shape == (2, 5)  # the user's model is left as it was


@pytest.mark.parametrize("make", [hf_vit, torchvision_vit, tiny_model])
def test_other_libraries_models_take_a_smaller_input_too(make):
    model = prepared(make())
    small = rewritten(model, smaller(model, 0.5))
    assert small.spec.height == 32
    assert small.network(pixels_for(small)).isfinite().all()


def test_a_model_of_one_size_is_refused_with_the_reason():
    model = prepared(nn.Sequential(nn.Conv2d(3, 2, 3, 2, 1), nn.Flatten(), nn.Linear(2 * 32 * 32, 5)))
    with pytest.raises(ModelError, match="shapes cannot be multiplied"):
        rewritten(model, smaller(model, 0.5))


def test_the_survey_finds_a_resnets_blocks_and_their_arithmetic():
    model = prepared(torchvision.models.resnet18())
    found = survey(model.network, pixels_for(model))
    assert [block.name for block in found.blocks] == [f"layer{n}.{m}" for n in (1, 2, 3, 4) for m in (0, 1)]
    assert [block.change is None for block in found.blocks] == [False, False, *[True, False] * 3]
    assert found.blocks[1].operations - found.blocks[0].operations == 2 * (2 * 16 * 16 * 64 * 64 * 9)


@torch.no_grad()
def test_the_block_that_adds_nothing_is_dropped_first_and_changes_nothing():
    module = torchvision.models.resnet18()
    module.layer3[1].bn2.weight.fill_(1e-6)
    model = prepared(module)
    dropped = least_useful(survey(model.network, pixels_for(model)).blocks, 0.25)
    assert dropped == ("layer3.1",)
    shorter = rewritten(model, Candidate(model.spec, model.preprocessing, dropped))
    assert len(survey(shorter.network, pixels_for(model)).blocks) == 7
    torch.testing.assert_close(shorter.network(pixels_for(model)), model.network(pixels_for(model)), atol=1e-4, rtol=0)


def test_a_refitted_head_and_its_left_out_answers_are_scikit_learns(monkeypatch):
    monkeypatch.setattr(heads, "_PENALTIES", (0.1,))
    random = np.random.default_rng(0)
    features = random.normal(2, [1, 2, 3, 4] * 10, (30, 40))
    wanted = features[:, :3] + random.normal(size=(30, 3))
    head, left_out = heads.fit_head(torch.tensor(features), torch.tensor(wanted))

    spread = features.std(axis=0, ddof=1)
    standard = (features - features.mean(axis=0)) / (spread + 0.1 * spread.mean())
    ridge = Ridge(alpha=0.1 * (standard**2).sum() / 30)
    fitted = head(torch.tensor(features).float()).detach()
    np.testing.assert_allclose(fitted, ridge.fit(standard, wanted).predict(standard), atol=1e-3)
    np.testing.assert_allclose(left_out[:1], ridge.fit(standard[1:], wanted[1:]).predict(standard[:1]), atol=1e-3)

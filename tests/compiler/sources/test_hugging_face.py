"""Models of transformers, against their own features, processors and post-processing."""

import numpy as np
import pytest
import torch
from torch import nn

import deploykit
from deploykit import Predictor
from deploykit.common.core.inputs import InputSpec
from deploykit.common.core.preprocessing import Preprocessing
from deploykit.compiler.sources import hf_adapters
from deploykit.compiler.sources.hf_processors import read_processor
from deploykit.compiler.sources.source import KnownDetector
from deploykit.runtime.media.resize import Picture, fit
from tests.compiler.sources.preparing import adapter_check, assert_same_boxes, prepared, shown
from tests.support import QUICK, need, photo

SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = SMALL | {"image_size": 32, "patch_size": 8}
BOTH = {"text_config": SMALL | {"vocab_size": 8}, "vision_config": VISION}
STAGES = {"hidden_sizes": [8] * 4, "depths": [1] * 4}
IMAGE = photo().resize((32, 32))


@pytest.fixture
def hf():
    need("transformers", "hf")
    torch.manual_seed(0)
    return __import__("transformers")


@pytest.fixture
def saved(hf, tmp_path):
    """Saves a model with its processor, and returns its name and what the processor makes of an image."""

    def save(model, processor=None, image=IMAGE):
        processor = processor or hf.ViTImageProcessor(size={"height": 32, "width": 32})
        model.eval().save_pretrained(tmp_path / "model")
        processor.save_pretrained(tmp_path / "model")
        return f"hf:{tmp_path / 'model'}", processor(image, return_tensors="pt")

    return save


def image_features(model, inputs):
    return model.get_image_features(**inputs).pooler_output


def pooled(model, inputs):
    return model(**inputs).pooler_output


def class_token(model, inputs):
    return model(**inputs).last_hidden_state[:, 0]


def mean_over(*axes):
    return lambda model, inputs: model(**inputs).last_hidden_state.mean(axes)


BACKBONES = {
    "CLIP": (lambda hf: hf.CLIPModel(hf.CLIPConfig(projection_dim=6, **BOTH)), image_features),
    "SigLIP": (lambda hf: hf.SiglipModel(hf.SiglipConfig(**BOTH)), image_features),
    "CLIP's tower": (
        lambda hf: hf.CLIPVisionModelWithProjection(hf.CLIPVisionConfig(projection_dim=6, **VISION)),
        lambda model, inputs: model(**inputs).image_embeds,
    ),
    "SigLIP's tower": (lambda hf: hf.SiglipVisionModel(hf.SiglipVisionConfig(**VISION)), pooled),
    "DINOv3": (lambda hf: hf.DINOv3ViTModel(hf.DINOv3ViTConfig(**VISION)), pooled),
    "ViT": (lambda hf: hf.ViTModel(hf.ViTConfig(**VISION)), pooled),
    "ViT without a pooler": (lambda hf: hf.ViTModel(hf.ViTConfig(**VISION), add_pooling_layer=False), class_token),
    "I-JEPA": (lambda hf: hf.IJepaModel(hf.IJepaConfig(**VISION)), mean_over(1)),
    "PoolFormer": (lambda hf: hf.PoolFormerModel(hf.PoolFormerConfig(**STAGES)), mean_over(2, 3)),
}


@pytest.mark.parametrize("name", BACKBONES)
def test_a_backbone_gives_its_own_vector_by_name_and_as_a_module(hf, saved, name):
    build, vector_of = BACKBONES[name]
    model = build(hf)
    address, inputs = saved(model)
    expected = vector_of(model, inputs)[0].detach().numpy()
    settings = {"resize_to": 32, "mean": 3 * [0.5], "std": 3 * [0.5]}
    for ours in (prepared(address), prepared(model, **settings)):
        np.testing.assert_allclose(shown(ours, IMAGE).embedding, expected, atol=1e-4)
        assert not any("text" in key for key in ours.network.state_dict())
        assert ours.original is None or adapter_check(ours).verdict == "pass"


def test_the_head_of_a_clip_classifier_comes_off(hf, saved):
    model = hf.CLIPForImageClassification(hf.CLIPConfig(**BOTH))
    address, inputs = saved(model)
    expected = pooled(model.vision_model, inputs)[0].detach().numpy()
    np.testing.assert_allclose(shown(prepared(address, num_classes=0), IMAGE).embedding, expected, atol=1e-4)


@pytest.mark.parametrize(("problem", "score"), [("regression", "none"), ("multi_label_classification", "sigmoid")])
def test_a_classifiers_config_says_what_its_logits_are_also_in_a_module(hf, problem, score):
    model = hf.ViTForImageClassification(hf.ViTConfig(num_labels=3, problem_type=problem, **VISION))
    assert prepared(model, resize_to=32, mean=3 * [0.5], std=3 * [0.5]).task.meaning.score == score


def test_attention_with_a_bias_exports_in_int8(hf, saved, tmp_path):
    config = hf.SwinConfig(embed_dim=16, depths=[1], num_heads=[2], window_size=4, image_size=32, num_labels=3)
    model = hf.SwinForImageClassification(config)
    address, inputs = saved(model)
    bundle = deploykit.export(address, quant="ptq", set=QUICK, device="cpu", out=tmp_path / "bundle")
    with Predictor(bundle, precision="float32") as predictor:
        logits = predictor.logits(np.asarray(IMAGE)[None])
    assert logits == pytest.approx(model(**inputs).logits.detach().numpy(), abs=1e-4)


def detector(hf, family):
    backbone = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_indices=[2])
    sizes = {"d_model": 32, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "encoder_layers": 1, "decoder_layers": 1}
    config = getattr(hf, f"{family}Config")(backbone_config=backbone, num_queries=6, num_labels=3, **sizes)
    model = getattr(hf, f"{family}ForObjectDetection")(config)
    for name, weight in model.named_parameters():
        if weight.ndim > 1:  # the library's own start gives every candidate nearly the same answer
            nn.init.normal_(weight, std=0.05 if "bbox" in name else 0.3)
    return model.eval()


@pytest.mark.parametrize("family", ["Detr", "ConditionalDetr"])
def test_a_detector_that_is_padded_to_one_size_gets_its_corner_and_its_mask(hf, saved, family):
    size = {"size": {"max_height": 64, "max_width": 64}, "pad_size": {"height": 64, "width": 64}}
    model, processor = detector(hf, family), getattr(hf, f"{family}ImageProcessor")(**size)
    image = photo().resize((64, 40))
    address, inputs = saved(model, processor, image)
    (theirs,) = processor.post_process_object_detection(model(**inputs), 0, [(64, 64)])
    theirs["boxes"] = theirs["boxes"].clamp(torch.zeros(4), torch.tensor([64.0, 40, 64, 40]))
    ours = prepared(address, threshold=0.01)
    assert_same_boxes(shown(ours, image).predictions, theirs, score=0.01)
    assert adapter_check(ours).verdict == "pass"
    ours.network.model._forward_pre_hooks.clear()
    assert adapter_check(ours).verdict == "fail"


def test_a_wrong_reading_of_a_detectors_scores_fails_its_stage(hf, monkeypatch):
    settings = {"resize_to": 64, "mean": 3 * [0.5], "std": 3 * [0.5]}
    assert adapter_check(prepared(detector(hf, "Detr"), **settings)).verdict == "pass"
    monkeypatch.setattr(hf_adapters, "_known_detector", lambda _: KnownDetector("cxcywh", "sigmoid", "last"))
    assert adapter_check(prepared(detector(hf, "Detr"), **settings)).verdict == "fail"


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("EfficientNet", {}),
        ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5, "do_center_crop": True}),
        ("Levit", {}),
        ("PoolFormer", {"size": {"shortest_edge": 384}}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("MobileViT", {"size": {"shortest_edge": 288}}),
        ("RfDetr", {"size": {"height": 96, "width": 96}}),
        ("Detr", {"size": {"max_height": 96, "max_width": 96}, "pad_size": {"height": 96, "width": 96}}),
    ],
)
def test_a_processors_settings_give_its_pixels(hf, family, options):
    processor = getattr(hf, f"{family}ImageProcessor")(**options)

    def load(_, **changes):
        return type(processor)(**options | changes)

    settings, _ = read_processor(hf, load, for_video=False, whole_image="Detr" in family)
    height, width = settings.pop("input_size")
    steps = Preprocessing(**settings)
    ours = steps.normalise(fit(Picture.of(np.asarray(photo())), steps, InputSpec(height=height, width=width))[None])
    theirs = processor(photo(), return_tensors="np")["pixel_values"]
    assert np.abs(ours - theirs).mean() * 255 * np.mean(steps.std) < 0.6


def test_a_padded_detectors_sizes_are_rounded_as_its_processor_rounds_them(hf):
    steps = Preprocessing(
        resize=(64, 64), interpolation="bilinear", mean=(0,), std=(1,), border=(0,), size_rounding="floor_by_scale"
    )
    for size in ((height, width) for height in range(40, 600, 7) for width in range(40, 600, 9)):
        theirs = hf.image_utils.get_image_size_for_max_height_width(size, 64, 64)
        assert steps.window(*size, InputSpec(height=64, width=64))[:2] == theirs


def test_weights_in_a_bin_file_are_not_sent_for_conversion(hf, tmp_path, monkeypatch):
    """The repository lies in a cache of our own, and the calls that would reach the hub are replaced."""
    import huggingface_hub

    commit, repository, asked = "c" * 40, tmp_path / "models--someone--old", []
    model = hf.ResNetForImageClassification(hf.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1]))
    for part in (model.config, hf.ConvNextImageProcessor(size={"shortest_edge": 32})):
        part.save_pretrained(repository / "snapshots" / commit)
    torch.save(model.state_dict(), repository / "snapshots" / commit / "pytorch_model.bin")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hf.modeling_utils, "is_offline_mode", lambda: False)
    monkeypatch.setattr(hf.modeling_utils, "has_file", lambda *_, **__: False)
    monkeypatch.setattr(
        hf.modeling_utils, "Thread", lambda **job: type("Job", (), {"start": lambda _: asked.append(job)})()
    )
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)

    prepared("hf:someone/old")
    assert asked == []
    hf.AutoModel.from_pretrained("someone/old", local_files_only=True)
    assert len(asked) == 1

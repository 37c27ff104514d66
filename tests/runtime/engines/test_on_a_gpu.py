"""What is most likely to break on a GPU. It needs only PyTorch, and no data or download."""

import threading
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import numpy as np
import pytest
import timm
import torch
import torchvision
from torch import nn

import deploykit
from deploykit import Predictor
from deploykit.common.bundle.reader import Bundle
from deploykit.common.core.inputs import InputSpec
from deploykit.common.host.machine import Device
from deploykit.runtime.engines.registry import open_checked, open_runtime
from deploykit.runtime.engines.torch import TorchRuntime
from deploykit.runtime.inference.cascade import Cascade
from tests import shapes
from tests.support import PREPROCESSING, QUICK, leaves, logit_error, settled, tiny_model

pytestmark = pytest.mark.gpu

SPEC = InputSpec(height=64, width=64)
FOR_A_GPU = {"quant": "fp16", "target": "gpu", "max_batch": 8, "device": "cpu"}
FAMILIES = {
    "ShuffleNet": lambda: torchvision.models.shufflenet_v2_x0_5(num_classes=10),  # it computes with its sizes
    "MobileNet": lambda: timm.create_model("tf_mobilenetv3_small_075", num_classes=10),  # so does its padding
}


@pytest.fixture
def device(gpu_or_rehearsal, caplog):
    yield gpu_or_rehearsal
    assert not [each for each in caplog.get_records("call") if "cannot be a CUDA graph" in each.getMessage()]


def in_float16(bundle, name, device):
    engine = open_checked(TorchRuntime, bundle, bundle.graph(name), Device.parse(device))
    assert engine.precision == "float16"
    engine.warm_up()
    return engine


@pytest.mark.parametrize("family", FAMILIES)
def test_both_float16_graphs_are_recorded_at_every_size(device, family, tmp_path):
    torch.manual_seed(0)
    model, pixels = settled(FAMILIES[family](), SPEC, bias=1), leaves(8, spec=SPEC)
    normalising = {"mean": PREPROCESSING.mean, "std": PREPROCESSING.std}
    bundle = Bundle.open(deploykit.export(model, input_size=64, **normalising, **FOR_A_GPU, out=tmp_path / "b"))
    expected = model(torch.tensor(PREPROCESSING.normalise(pixels))).detach().numpy()
    for name in ("program", "torchscript_half"):
        engine = in_float16(bundle, name, device)
        for count in (8, 1, 3, 2):
            assert logit_error(engine.run(pixels[:count])["logits"], expected[:count]) < 0.05


class DenseDetector(shapes.ColourDetector):
    """It adds weak candidates, so that its outputs are condensed."""

    def forward(self, images):
        found = super().forward(images)
        weak = (self.colours(images).flatten(2).transpose(1, 2).sigmoid() - 9).repeat(1, 1, 2)
        return {name: torch.cat([weak[..., : each.shape[2]], each], dim=1) for name, each in found.items()}


def test_a_detector_gives_a_cpus_boxes_from_its_best_candidates(device, tmp_path):
    settings = shapes.INPUT | FOR_A_GPU | {"labels": shapes.NAMES, "task": "detection"}
    bundle = Bundle.open(deploykit.export(DenseDetector(), **settings, out=tmp_path / "b"))
    cascade, scenes = (
        Cascade.of_one(bundle, in_float16(bundle, "program", device)),
        [shapes.scene(n)[0] for n in range(5)],
    )
    assert cascade.variants[0].condenses
    with Predictor(bundle.folder, device="cpu") as on_a_cpu:
        expected = list(on_a_cpu.predict_many(scenes))
    for ours, theirs in zip(cascade.results(["scene"] * 5, list(cascade.answer(scenes)), 5), expected, strict=True):
        boxes = [[each.box for each in sorted(one.predictions, key=lambda each: each.index)] for one in (ours, theirs)]
        assert len(boxes[0]) == 2
        np.testing.assert_allclose(*boxes, atol=1)


def test_a_segmenter_gives_the_same_mask_from_its_borders(device, gpu_segmenter):
    bundle, scenes = Bundle.open(gpu_segmenter), [shapes.scene(seed)[0] for seed in range(3)]
    cascade = Cascade.of_one(bundle, in_float16(bundle, "program", device))
    assert cascade.variants[0].condenses
    masks = [[each.answer for each in one.answer(scenes)] for one in (cascade, cascade.with_whole_outputs())]
    assert np.array_equal(*masks)


def test_prepare_qat_trains_in_a_loop_of_ones_own_and_exports(device, tmp_path):
    images = torch.tensor(PREPROCESSING.normalise(leaves(32)))
    wanted = tiny_model()(images).detach().to(device)
    model = deploykit.prepare_qat(tiny_model(), data=images, bits=4, target="gpu", device=device, set=QUICK).to(device)
    before, optimizer = deepcopy(model).eval(), torch.optim.Adam(model.parameters(), 2e-4)
    for _ in range(40):
        optimizer.zero_grad()
        nn.functional.mse_loss(model.train()(images.to(device)), wanted).backward()
        optimizer.step()
    errors = [float((each(images.to(device)) - wanted).detach().norm()) for each in (before, model.eval())]
    assert errors[1] < 0.9 * errors[0]
    bundle = Bundle.open(deploykit.export(model, keep=0, max_batch=4, out=tmp_path / "b"))
    assert bundle.manifest.quantization.learned == "thresholds and weights"


def test_a_reload_under_traffic_changes_no_answer(device, fp16_bundle):
    """As the server does: it opens and warms up a new engine while the old one answers, and then drops the old."""
    bundle, pixels, is_over = Bundle.open(fp16_bundle), leaves(4), threading.Event()
    expected = tiny_model()(torch.tensor(PREPROCESSING.normalise(pixels))).detach().numpy()
    serving = [in_float16(bundle, "program", device)]

    def client(count):
        errors = []
        while not errors or not is_over.wait(0.001):
            errors.append(logit_error(serving[0].run(pixels[:count])["logits"], expected[:count]))
        return max(errors)

    with ThreadPoolExecutor(4) as pool:
        worst = pool.map(client, range(1, 5))
        try:
            for runtime in ("torch", "auto", "torch"):
                engine = open_runtime(bundle, runtime, device)
                engine.warm_up()
                serving[0] = engine
        finally:
            is_over.set()
        assert max(worst) < 0.02

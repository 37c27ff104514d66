"""What every runtime must do, on each device that it supports."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from deploykit import UsageError
from deploykit.common.bundle.reader import Bundle
from deploykit.common.host.libraries import import_onnxruntime
from deploykit.runtime.engines.registry import RUNTIMES, open_runtime
from tests.support import PREPROCESSING, leaves, logit_error, need, tiny_model

PIXELS = leaves(9, start=900)
RTX_CAPABILITIES = [(7, 5), (8, 0), (8, 6), (8, 9), (12, 0), (12, 1)]
NEEDS = {"tensorrt": "tensorrt", "tensorrt-rtx": "tensorrt_rtx", "torch-tensorrt": "torch_tensorrt"}
EVERY = [
    pytest.param((name, device, bundle), id=f"{name}-{device}-{bundle}", marks=[pytest.mark.gpu] * (device == "cuda"))
    for name, runtime in RUNTIMES.items()
    for device in runtime.takes
    for bundle in ("float_bundle", "fp16_bundle", "int8_bundle")
    if name != "torch-tensorrt" or bundle == "fp16_bundle"
]


@pytest.fixture(scope="module", params=EVERY)
def runtime(request):
    name, device, bundle = request.param
    if name == "tensorrt-rtx" and torch.cuda.get_device_capability() not in RTX_CAPABILITIES:
        pytest.skip("needs an RTX GPU")
    if module := NEEDS.get(name):
        pytest.importorskip(module, reason=f"needs the extra for {name}")
    if name == "openvino":
        need("openvino", "dev")
    if (name, device) == (
        "onnxruntime",
        "cuda",
    ) and "CUDAExecutionProvider" not in import_onnxruntime().get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    return open_runtime(Bundle.open(request.getfixturevalue(bundle)), name, device)


@pytest.mark.parametrize("count", [1, 3, 4, 9])  # max_batch is 4
def test_logits_match_the_eager_model(runtime, count):
    expected = tiny_model()(torch.tensor(PREPROCESSING.normalise(PIXELS[:count]))).detach().numpy()
    logits = runtime.run(PIXELS[:count])["logits"]
    assert logits.dtype == np.float32
    exact = runtime.precision == "float32" and runtime.device.kind == "cpu"
    assert logit_error(logits, expected) < (0.15 if runtime.precision == "int8" else 1e-4 if exact else 2e-2)


def test_threads_get_their_own_answers(runtime):
    batches = [PIXELS[index % 9][None] for index in range(60)]
    expected = [runtime.run(batch)["logits"] for batch in batches]
    with ThreadPoolExecutor(6) as pool:
        np.testing.assert_allclose([each["logits"] for each in pool.map(runtime.run, batches)], expected, atol=1e-4)


def test_an_empty_or_strided_batch_works(runtime):
    assert runtime.run(PIXELS[:0])["logits"].shape == (0, 10)
    mirrored = PIXELS[:, ::-1]
    np.testing.assert_allclose(runtime.run(mirrored)["logits"], runtime.run(mirrored.copy())["logits"], atol=1e-4)


@pytest.mark.parametrize("batch", [PIXELS[0], PIXELS.astype(np.float32), PIXELS.transpose(0, 3, 1, 2)])
def test_a_wrong_batch_is_refused(runtime, batch):
    with pytest.raises(UsageError, match=r"takes uint8 of shape \(N, 32, 32, 3\)"):
        runtime.run(batch)

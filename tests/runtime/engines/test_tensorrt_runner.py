"""The `tensorrt-rtx` runtime builds a real engine, and answers with stand-ins for the device."""

import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from deploykit import Predictor
from deploykit.common.bundle.reader import Bundle
from deploykit.common.core.inputs import DevicePixels
from deploykit.runtime.engines.tensorrt import TensorRtRtxRuntime
from tests import shapes
from tests.support import PREPROCESSING, leaves, need, tiny_model

PIXELS = leaves(9, start=900)


@pytest.fixture(scope="module")
def expected():
    return tiny_model()(torch.tensor(PREPROCESSING.normalise(PIXELS))).detach().numpy()


@pytest.fixture
def stand_ins():
    need("tensorrt_rtx", "tensorrt-rtx")
    from tests.runtime.engines import stand_in_gpu

    return stand_in_gpu


@pytest.fixture
def graph(float_bundle):
    graph = Bundle.open(float_bundle).reference
    return replace(graph, input=graph.input.model_copy(update={"max_batch": 8}))


@pytest.fixture
def cuda(stand_ins, graph):
    with stand_ins.stand_in_gpu(graph) as cuda:
        yield cuda
        gc.collect()


@pytest.fixture
def open_engine(stand_ins, cuda, graph):
    return lambda: TensorRtRtxRuntime(graph, stand_ins.GPU)


def test_after_the_warm_up_threads_get_their_own_answers_from_recordings_alone(open_engine, cuda, expected):
    engine = open_engine()
    engine.warm_up()
    contexts = {name: count for name, count in cuda.calls.items() if "profile" in name}
    assert contexts == {"8 in profile 0": 2, "4 in profile 1": 2, "2 in profile 1": 2, "1 in profile 1": 2}
    cuda.calls.clear()
    rows = [slice(start % 4, start % 4 + start % 6 + 1) for start in range(40)]
    with ThreadPoolExecutor(6) as pool:
        for own, outputs in zip(rows, list(pool.map(lambda own: engine.run(PIXELS[own]), rows)), strict=True):
            np.testing.assert_allclose(outputs["logits"], expected[own], atol=1e-3)
    assert (cuda.calls["cudaGraphLaunch"], cuda.calls["execute_async_v3"], cuda.calls["cudaMalloc"]) == (40, 0, 0)


def test_pixels_on_the_device_need_not_be_aligned(open_engine, expected):
    memory = np.append(np.uint8(0), PIXELS)
    on_device = DevicePixels(memory.ctypes.data + 1, PIXELS.shape, lambda: pytest.fail("they crossed to the host"))
    np.testing.assert_allclose(open_engine().run(on_device)["logits"], expected, atol=1e-3)


def test_an_engine_that_cannot_be_recorded_says_so_once_and_still_answers(open_engine, cuda, expected, caplog):
    cuda.can_capture, engine = False, open_engine()
    engine.warm_up()
    np.testing.assert_allclose(engine.run(PIXELS)["logits"], expected, atol=1e-3)
    assert (caplog.text.count("cannot be a CUDA graph"), cuda.calls["cudaStreamBeginCapture"]) == (1, 1)


def test_a_dropped_engine_frees_its_memory_and_leaves_its_kernels_to_the_next(open_engine, cuda):
    engine = open_engine()
    engine.run(PIXELS)
    assert cuda.owned
    del engine
    assert not cuda.owned
    open_engine()
    cuda.kernel_cache.deserialize.assert_called_once_with(b"kernels")


def test_a_mask_comes_from_the_condensed_outputs(stand_ins, gpu_segmenter):
    pixels, _, _ = shapes.scene(0)
    with stand_ins.stand_in_gpu(Bundle.open(gpu_segmenter).graph("gpu")) as cuda:
        with Predictor(gpu_segmenter, runtime="tensorrt-rtx", frontend="cpu") as predictor:
            cuda.calls.clear()
            mask = predictor.predict(pixels).mask
        del predictor
        gc.collect()
    assert cuda.calls["cudaMemcpyAsync"] == 1 + 4  # the pixels, and each condensed output once
    with Predictor(gpu_segmenter, device="cpu") as on_a_cpu:
        assert (mask == on_a_cpu.predict(pixels).mask).mean() > 0.999  # one is float16

"""Triton's schema reads the configs, and DALI runs the pipelines. `test_server.py` starts Triton itself."""

import numpy as np
import pytest
from PIL import ExifTags, Image

from deploykit.common.core.inputs import InputSpec
from deploykit.common.core.sampling import Sampling
from deploykit.runtime.media.cpu import CpuFrontEnd
from tests.support import LABELS, PREPROCESSING, encoded, need, photo


@pytest.fixture(autouse=True)
def _extras():
    need("nvidia.dali", "dali")
    need("tritonclient", "dev")


def serialized_pipeline(*arguments):
    from deploykit.runtime.triton import preprocessing

    return preprocessing.serialized_pipeline(*arguments)


def configs(repository):
    from google.protobuf import text_format
    from tritonclient.grpc.model_config_pb2 import ModelConfig

    return {
        folder.name: text_format.Parse((folder / "config.pbtxt").read_text(), ModelConfig())
        for folder in repository.iterdir()
    }


def run_pipeline(serialized, files):
    from nvidia.dali import Pipeline

    pipeline = Pipeline.deserialize(serialized, device_id=None, prefetch_queue_depth=1, batch_size=len(files))
    pipeline.feed_input("encoded", [np.frombuffer(data, np.uint8) for data in files])
    return np.array(pipeline.run()[0].as_tensor())


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_the_configs_fit_tritons_schema_and_each_other(cli, int8_bundle, tmp_path, target):
    assert cli("triton", "-b", int8_bundle, "--name", "m", "--target", target).status == 0
    found = configs(repository := tmp_path / "model_repository")
    assert {name: config.name for name, config in found.items()} == {
        name: name for name in ("m", "m_network", "m_preprocess")
    }
    tensors = {tensor.name: (tensor.data_type, tensor.dims) for tensor in found["m"].input}
    for step in found["m"].ensemble_scheduling.step:
        model = found[step.model_name]
        assert (model.max_batch_size, model.HasField("dynamic_batching")) == (4, True)
        assert [tensors[step.input_map[each.name]] for each in model.input] == [
            (each.data_type, each.dims) for each in model.input
        ]
        tensors |= {step.output_map[each.name]: (each.data_type, each.dims) for each in model.output}
    for output in found["m"].output:
        assert tensors[output.name] == (output.data_type, output.dims)
        assert (repository / "m" / output.label_filename).read_text().splitlines() == LABELS
    assert (repository / "m/1").is_dir()
    assert found["m_network"].HasField("optimization") == (target == "gpu")
    assert "exists and is left alone" in cli("triton", "-b", int8_bundle, "--name", "m").err


@pytest.mark.parametrize(
    ("layout", "changes"),
    [
        ("uint8_nhwc", {}),
        ("uint8_nhwc", {"size_rounding": "nearest", "offset_rounding": "floor"}),
        ("uint8_nhwc", {"border": (114, 20, 200), "size_rounding": "nearest_by_scale"}),
        ("float_nchw", {"border": (0, 0, 0), "size_rounding": "nearest_by_ratio", "border_rounding": "nearest"}),
        (
            "uint8_nhwc",
            {"border": (9, 9, 9), "size_rounding": "floor_by_scale", "pad_at": "corner", "resize": (64, 48)},
        ),
        ("float_nchw", {"keep_ratio": False, "channel_order": "bgr"}),
    ],
)
def test_the_pipeline_works_out_the_same_crop_for_any_size_and_orientation(layout, changes):
    spec, steps = (
        InputSpec(height=64, width=48, layout=layout),
        PREPROCESSING.model_copy(update={"resize": (71, 55), **changes}),
    )
    files, exif = [], Image.Exif()
    for number, size in enumerate(np.random.default_rng(0).integers(40, 300, (32, 2)).tolist()):
        exif[ExifTags.Base.Orientation] = number % 8 + 1
        files.append(encoded(photo().resize(size), "JPEG", exif=exif))
    ours, expected = (
        run_pipeline(serialized_pipeline(spec, steps, False), files),
        CpuFrontEnd(spec, steps, Sampling()).load(files).blocks[0].pixels,
    )
    errors = (
        np.abs(ours - steps.normalise(expected)) * 64 if layout == "float_nchw" else np.abs(ours.astype(int) - expected)
    )
    assert errors.mean(axis=(1, 2, 3)).max() < 1  # one pixel of shift gives more than 5


@pytest.mark.parametrize("rounding", ["nearest", "nearest_by_ratio", "nearest_by_scale"])
def test_the_pipeline_rounds_an_exact_half_as_the_cpu_front_end_does(rounding):
    spec = InputSpec(height=28, width=28)
    steps = PREPROCESSING.model_copy(update={"resize": (28, 28), "border": (0, 0, 0), "size_rounding": rounding})
    sizes = [(w, h) for w in (168, 280, 392) for h in range(16, w) if 56 * h % w == 0 and 56 * h // w % 2]
    for start in range(0, len(sizes), spec.max_batch):
        files = [encoded(Image.new("RGB", size, "white"), "PNG") for size in sizes[start : start + spec.max_batch]]
        expected = CpuFrontEnd(spec, steps, Sampling()).load(files).blocks[0].pixels
        assert np.array_equal(run_pipeline(serialized_pipeline(spec, steps, False), files), expected)


def test_tensorrt_builds_once_before_the_first_request_and_keeps_the_graphs_types(cli, int8_bundle, tmp_path):
    assert cli("triton", "-b", int8_bundle).status == 0
    found = configs(tmp_path / "model_repository")
    (tensorrt,) = found["model_network"].optimization.execution_accelerators.gpu_execution_accelerator
    assert tensorrt.parameters["trt_profile_min_shapes"] == "pixels:1x32x32x3"
    assert tensorrt.parameters["trt_profile_max_shapes"] == "pixels:4x32x32x3"
    assert tensorrt.parameters["trt_engine_cache_enable"] == "true"
    assert "precision_mode" not in tensorrt.parameters
    (warm_up,) = found["model_network"].model_warmup
    assert list(warm_up.inputs["pixels"].dims) == [32, 32, 3]
    assert int(found["model_preprocess"].parameters["num_threads"].string_value) > 1

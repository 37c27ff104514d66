"""A real Triton server loads our repositories, and tritonclient gets `predict`'s answers.

Its `dali` and `onnxruntime` back ends are stood in for; see `stand_in_backend.py`.
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest

import deploykit
from deploykit import Predictor
from deploykit.common.bundle.reader import Bundle
from deploykit.common.bundle.writer import write_manifest
from deploykit.runtime.triton.repository import write_repository
from tests import shapes
from tests.support import LABELS, eventually, installed_tool, need, tiny_model

AS_IN_TRITON = {"runtime": "onnxruntime", "frontend": "dali", "device": "cpu"}


@pytest.fixture(scope="module")
def tools():
    need("nvidia.dali", "dali")
    need("tritonclient", "dev")
    return installed_tool("triton")


@pytest.fixture(scope="module")
def files(photos):
    """Their lengths differ, so a batch of them is ragged."""
    return [path.read_bytes() for path in sorted(photos.iterdir())[:12]]


@pytest.fixture(scope="module")
def binary_bundle(tools, tmp_path_factory, files):
    """Its stored threshold lies where it decides otherwise than 0.5 does."""
    out = tmp_path_factory.mktemp("binary") / "bundle"
    deploykit.export(tiny_model(classes=2), task="binary", max_batch=4, device="cpu", out=out)
    with Predictor(out, **AS_IN_TRITON) as predictor:
        answers = predictor.predict_many(files, 2)
        scores = sorted(each.score for result in answers for each in result.predictions if each.index == 1)
    at = next(at for at in (2, 8) if not scores[at] <= 0.5 <= scores[at + 1])
    write_manifest(out, Bundle.open(out).manifest.with_threshold((scores[at] + scores[at + 1]) / 2))
    return out


@pytest.fixture(scope="module")
def detector(tools, tmp_path_factory):
    out = tmp_path_factory.mktemp("detector") / "bundle"
    return deploykit.export(shapes.ColourDetector(), **shapes.INPUT, labels=shapes.NAMES, out=out)


def back_ends(tools, folder):
    own = tools / "pytriton/tritonserver"
    shutil.copytree(own / "backends", folder / "pytriton/tritonserver/backends")
    (folder / "nvidia_pytriton.libs").symlink_to(tools / "nvidia_pytriton.libs")  # they are found by relative paths
    backends = folder / "pytriton/tritonserver/backends"
    shutil.copy(
        own / f"python_backend_stubs/3.{sys.version_info.minor}/triton_python_backend_stub", backends / "python"
    )
    for name in ("dali", "onnxruntime"):
        (backends / name).mkdir()
        shutil.copy(Path(__file__).with_name("stand_in_backend.py"), backends / name / "model.py")
    return backends


@pytest.fixture(scope="module")
def infer(tools, tmp_path_factory, int8_bundle, binary_bundle, detector):
    """Starts the server, with one port on loopback, and returns a function that sends it a file."""
    import tritonclient.http as triton

    folder = tmp_path_factory.mktemp("triton")
    for name, bundle in {"classifier": int8_bundle, "binary": binary_bundle, "detector": detector}.items():
        write_repository(Bundle.open(bundle), folder / "models", name, on_gpu=False)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        tools / "pytriton/tritonserver/bin/tritonserver",
        *(f"--model-repository={folder / 'models'}", f"--backend-directory={back_ends(tools, folder)}"),
        *("--http-address=127.0.0.1", f"--http-port={port}"),
        *(f"--allow-{service}=false" for service in ("grpc", "metrics", "sagemaker", "vertex-ai")),
        "--backend-config=python,shm-default-byte-size=4000000",
    ]
    environment = os.environ | {
        "PYTHONHOME": sys.base_prefix,
        "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
        "ENVIRONMENT_PACKAGES": sysconfig.get_path("platlib"),
        "OLDER_NUMPY": str(tools),
        "ORT_DISABLE_TELEMETRY": "1",
    }
    log = folder / "log"

    def is_ready():
        with suppress(ConnectionError), closing(triton.InferenceServerClient(f"127.0.0.1:{port}")) as client:
            return client.is_server_ready()

    def infer(model, file, **class_counts):
        request = triton.InferInput("encoded", [1, len(file)], "UINT8")
        request.set_data_from_numpy(np.frombuffer(file, np.uint8)[None])
        outputs = [triton.InferRequestedOutput(name, class_count=count) for name, count in class_counts.items()]
        with closing(triton.InferenceServerClient(f"127.0.0.1:{port}")) as client:
            result = client.infer(model, [request], outputs=outputs)
        return [result.as_numpy(name)[0] for name in class_counts]

    with (
        log.open("w") as output,
        subprocess.Popen(command, env=environment, stdout=output, stderr=output, process_group=0) as server,
    ):
        try:
            eventually(lambda: server.poll() is not None or is_ready())
            assert server.poll() is None, log.read_text()
            yield infer
        finally:
            server.terminate()  # so that it removes its shared memory
            with suppress(subprocess.TimeoutExpired):
                server.wait(30)
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


def ranked(entries):
    """Reads what the classification extension returns."""
    rows = (entry.decode().split(":") for entry in entries)
    return [(float(score), int(index), label) for score, index, label in rows]


def test_a_classifier_gives_predicts_classes_and_labels_to_clients_at_once(infer, int8_bundle, files):
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda file: ranked(*infer("classifier", file, scores=10)), files))
    with Predictor(int8_bundle, **AS_IN_TRITON) as predictor:
        for answer, result in zip(answers, predictor.predict_many(files, 10), strict=True):
            assert answer[0][1] == result.predictions[0].index
            assert {label: score for score, _, label in answer} == pytest.approx(
                {each.label: each.score for each in result.predictions}, abs=0.02
            )
            assert all(LABELS[index] == label for _, index, label in answer)


def test_a_binary_model_decides_by_its_stored_threshold(infer, binary_bundle, files):
    answers = [map(ranked, infer("binary", file, decisions=1, scores=1)) for file in files]
    decided, by_score = zip(*((decisions[0][2], scores[0][2]) for decisions, scores in answers), strict=True)
    with Predictor(binary_bundle, **AS_IN_TRITON) as predictor:
        assert list(decided) == [result.predictions[0].label for result in predictor.predict_many(files)]
    assert decided != by_score


def test_a_detector_marks_predicts_boxes(infer, detector, scenes):
    with Predictor(detector, **AS_IN_TRITON) as predictor:
        for path in sorted((scenes / "images").iterdir())[:4]:
            boxes, scores, decisions = infer("detector", path.read_bytes(), boxes=0, scores=0, decisions=0)
            found = {
                int(index): [*boxes[row] * (200, 120, 200, 120), scores[row, index]]
                for row, index in np.argwhere(decisions)
            }
            expected = predictor.predict(path).predictions
            assert len(found) == len(expected) == 2
            for each in expected:
                assert found[each.index] == pytest.approx([*each.box, each.score], abs=0.02)

import gc
import logging
import math
import os
import shutil
import signal
import subprocess
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock
from hypothesis import settings
from PIL import Image
from torch._export import utils as export_utils
from torch.onnx._internal.exporter._registration import ONNXRegistry

import deploykit
from deploykit.cli import main
from deploykit.common.host.memory import keep_freed_memory
from deploykit.compiler.export import precisions
from deploykit.runtime.engines import fastest
from tests import shapes
from tests.support import QUICK, leaves, need, tiny_model, unavailable

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or importing it asks PyPI for a newer version

keep_freed_memory()  # as the command line does

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="skip the tests that export, train or start a process")


def pytest_collection_finish():
    """What the imports made stays to the end. Collecting garbage among it took a sixth of an export test's time."""
    gc.set_threshold(20_000)  # as the command line does
    gc.freeze()


def pytest_runtest_setup(item):
    is_rehearsed = "DEPLOYKIT_REHEARSAL" in os.environ and "gpu_or_rehearsal" in item.fixturenames
    if item.get_closest_marker("gpu") and not torch.cuda.is_available() and not is_rehearsed:
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory):
    """Keeps the tests away from the user's cache, bundle and calib/images."""
    with pytest.MonkeyPatch.context() as patch:
        if data := os.environ.get("DEPLOYKIT_TEST_DATA"):
            patch.setenv("DEPLOYKIT_TEST_DATA", str(Path(data).resolve()))
        patch.setenv("DEPLOYKIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("DEPLOYKIT_BUNDLE", raising=False)
        patch.chdir(tmp_path_factory.mktemp("cwd"))
        yield


@pytest.fixture(scope="session", autouse=True)
def _quick_exports():
    """Saves each of the several hundred tiny exports a third of its time, and changes none of their files."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fastest, "_SECONDS_A_TURN", 0.02)
        # The ONNX exporter builds the same table of operators at every call.
        patch.setattr(ONNXRegistry, "from_torchlib", staticmethod(cache(ONNXRegistry.from_torchlib)))
        # Each decomposition lists all of torch's operators, once for each of their namespaces.
        patch.setattr(export_utils, "_materialize_cpp_cia_ops", cache(export_utils._materialize_cpp_cia_ops))
        yield


@pytest.fixture(scope="session", autouse=True)
def _untimed_precisions():
    """No precision joins or passes int8 by its speed, which for a tiny network is chance."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fastest, "_MIN_SPEEDUP", math.inf)
        patch.setattr(precisions, "_TRIFLING_SECONDS", math.inf)
        yield


@pytest.fixture(scope="session", autouse=True)
def _quick(request, _isolated, _quick_exports, _untimed_precisions):
    """With --quick, a test may use the shared tiny bundles, and is skipped where it starts slow work of its own."""
    start_process = subprocess.Popen.__init__

    def skip(*_, **__):
        pytest.skip("too slow for --quick")

    def start_unless_python(process, args, *others, **options):
        if args[0] == sys.executable:
            skip()
        start_process(process, args, *others, **options)

    with pytest.MonkeyPatch.context() as patch:
        if request.config.getoption("--quick"):
            for name in ("float_bundle", "fp16_bundle", "int8_bundle"):
                request.getfixturevalue(name)
            patch.setattr(subprocess.Popen, "__init__", start_unless_python)
            for slow in ("torch.export.export", "deploykit.compiler.training.loop.Trainer.run"):
                patch.setattr(slow, skip)
            patch.delenv("DEPLOYKIT_TEST_DATA", raising=False)
            patch.delenv("DEPLOYKIT_FAIL_ON_SKIP", raising=False)
        yield


@pytest.fixture(scope="session")
def gpu_or_rehearsal():
    """The device of a `gpu` test that `prove_gpu.py --rehearse` also runs."""
    return "cpu" if "DEPLOYKIT_REHEARSAL" in os.environ else "cuda:0"


@pytest.fixture(scope="session")
def shared():
    if not os.environ.get("DEPLOYKIT_TEST_DATA"):
        unavailable("needs the public test data: set DEPLOYKIT_TEST_DATA")
    return Path(os.environ["DEPLOYKIT_TEST_DATA"])


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for number, pixels in enumerate(leaves(30, start=500)):
        Image.fromarray(pixels).resize((60, 48)).save(folder / f"{number:02}.jpg", quality=95)
    return folder


@pytest.fixture(scope="session")
def float_bundle(tmp_path_factory):
    return deploykit.export(tiny_model(), max_batch=4, device="cpu", out=tmp_path_factory.mktemp("float") / "bundle")


@pytest.fixture(scope="session")
def fp16_bundle(tmp_path_factory):
    out = tmp_path_factory.mktemp("fp16") / "bundle"
    return deploykit.export(tiny_model(), quant="fp16", target="gpu", max_batch=4, device="cpu", out=out)


@pytest.fixture(scope="session")
def int8_bundle(tmp_path_factory, photos):
    out = tmp_path_factory.mktemp("int8") / "bundle"
    return deploykit.export(tiny_model(), quant="pact", data=photos, max_batch=4, device="cpu", set=QUICK, out=out)


@pytest.fixture(scope="session")
def resnet18_pact(tmp_path_factory, shared):
    """It is slow to export, so the workers of one run share it."""
    folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        folder = folder.parent
    out = folder / "resnet18-pact"
    with FileLock(folder / "resnet18-pact.exporting"):
        if not out.exists():
            quick = {"calibration.images": 64, "calibration.held_out": 16, "train.steps": 4}
            data = shared / "imagenet-sample/fit.txt"
            deploykit.export("resnet18.a1_in1k", quant="pact", data=data, set=quick, out=out)
    return out


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    return shapes.write_scenes(tmp_path_factory.mktemp("scenes"), 20)


@pytest.fixture(scope="session")
def detector_bundle(tmp_path_factory, scenes):
    settings = {"labels": shapes.NAMES, "quant": "pact", "val": scenes / "coco.json", "keep": 0.9, "set": QUICK}
    out = tmp_path_factory.mktemp("detector") / "bundle"
    return deploykit.export(shapes.ColourDetector(), **shapes.INPUT, **settings, data=scenes, out=out)


@pytest.fixture(scope="session")
def segmenter_bundle(tmp_path_factory, scenes):
    settings = {"labels": shapes.MASK_NAMES, "quant": "pact", "val": scenes, "set": QUICK}
    out = tmp_path_factory.mktemp("segmenter") / "bundle"
    return deploykit.export(shapes.colour_segmenter(), **shapes.INPUT, **settings, data=scenes, out=out)


@pytest.fixture(scope="session")
def gpu_segmenter(tmp_path_factory):
    """It is large enough for condensed outputs."""
    settings = shapes.INPUT | {"input_size": (288, 320), "labels": shapes.MASK_NAMES, "quant": "fp16", "target": "gpu"}
    return deploykit.export(shapes.colour_segmenter(), **settings, out=tmp_path_factory.mktemp("segmenter") / "gpu")


@pytest.fixture
def own_bundle(float_bundle, tmp_path):
    """A copy that the test may damage."""
    return shutil.copytree(float_bundle, tmp_path / "bundle")


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Runs the real entry point in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        logger, on_term = logging.getLogger("deploykit"), signal.getsignal(signal.SIGTERM)
        monkeypatch.setattr(sys, "argv", ["deploykit", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        logger.handlers, logger.propagate = [], True
        logger.setLevel(logging.NOTSET)
        signal.signal(signal.SIGTERM, on_term)
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stop.value.code, out=out, err=err)

    return run


@pytest.fixture
def page():
    """A page of headless Chromium."""
    need("playwright", "dev")
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        unavailable("needs Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium).new_page()

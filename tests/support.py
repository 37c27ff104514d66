"""Small real models and files for the tests."""

import io
import os
import subprocess
import sys
import time
from fractions import Fraction
from importlib import import_module
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.models.mobilenetv3 import InvertedResidualConfig

from deploykit.common.config.schema import Recipe
from deploykit.common.core.inputs import InputSpec
from deploykit.common.core.outputs import Meaning, relative_error
from deploykit.common.core.preprocessing import Preprocessing
from deploykit.common.datasets.generated import dead_leaves
from deploykit.common.tasks.comparisons import Agreement, RightAnswers
from deploykit.compiler.graphs.capture import capture
from deploykit.compiler.graphs.network import Network
from deploykit.compiler.objectives.classification import ClassificationObjective
from deploykit.compiler.planning.plan import width_rules
from deploykit.compiler.quant.calibration import calibrate, fit_weight_thresholds
from deploykit.compiler.quant.simulation import Simulation
from deploykit.runtime.checks.intervals import estimate

SPEC = InputSpec(height=32, width=32)
PREPROCESSING = Preprocessing(resize=(36, 36), interpolation="bicubic", mean=(0.5, 0.4, 0.3), std=(0.2, 0.25, 0.3))
LABELS = [f"class {letter}" for letter in "abcdefghij"]
OBJECTIVE = ClassificationObjective(Meaning("classification", 10))
QUICK = ["calibration.generated_images=16", "calibration.held_out=8", "train.steps=4"]
MOBILENET_BLOCKS = [  # one of each kind: with and without squeeze-excite, an expansion and a skip, and each activation
    InvertedResidualConfig(16, 3, 16, 16, True, "RE", 2, 1, width_mult=1),
    InvertedResidualConfig(16, 3, 48, 24, False, "RE", 2, 1, width_mult=1),
    InvertedResidualConfig(24, 5, 72, 24, True, "HS", 1, 1, width_mult=1),
    InvertedResidualConfig(24, 5, 96, 48, True, "HS", 2, 1, width_mult=1),
]


def unavailable(reason):
    if os.environ.get("DEPLOYKIT_FAIL_ON_SKIP"):
        pytest.fail(f"{reason}, and DEPLOYKIT_FAIL_ON_SKIP is set")
    pytest.skip(reason)


def need(module, extra):
    if not find_spec(module.partition(".")[0]) or not find_spec(module):
        unavailable(f"needs {module}, which the {extra} extra installs")


def installed_tool(name):
    """Returns the folder of a package that `make test-tools` installs beside the environment."""
    folder = Path(os.environ.get("DEPLOYKIT_TEST_TOOLS") or Path(__file__).parents[1] / "build/test-tools", name)
    if not folder.is_dir():
        unavailable(f"needs {name}, which `make test-tools` installs")
    return folder.resolve()


class Block(nn.Module):
    def __init__(self, before, after, stride):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after, eps=1e-2)
        self.conv2, self.bn2 = nn.Conv2d(after, after, 3, 1, 1), nn.BatchNorm2d(after)
        self.down = nn.Conv2d(before, after, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        out = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        out += self.down(x)
        return out.relu()


class TinyResNet(nn.Module):
    """Six convolutions and a linear layer, with a max-pool and both kinds of skip."""

    def __init__(self, classes=10, named=True):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 1, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2))
        self.block1, self.block2 = Block(16, 16, 1), Block(16, 32, 2)
        self.fc = nn.Linear(32, classes)
        self.pretrained_cfg = {
            "input_size": (3, 32, 32),
            "crop_pct": 0.875,
            "interpolation": "bicubic",
            "mean": PREPROCESSING.mean,
            "std": PREPROCESSING.std,
            "label_names": LABELS[:classes] if named else None,
        }

    def forward(self, x):
        return self.fc(self.block2(self.block1(self.stem(x))).mean((2, 3)))


def leaves(count, start=100, spec=SPEC):
    return np.stack([dead_leaves(spec, seed) for seed in range(start, start + count)])


def settled(model, spec=SPEC, preprocessing=PREPROCESSING, bias=0):
    """Gives a random model the batch-norm statistics of its own activations, as training would.

    A deep random network magnifies any noise. A positive `bias` makes it more linear, and so calmer.
    """
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d | nn.BatchNorm3d) and norm.affine:
            norm.momentum = 1.0
            nn.init.uniform_(norm.weight, 0.5, 1.5)
            nn.init.normal_(norm.bias, bias, 0.3)
    with torch.no_grad():
        model.train()(torch.tensor(preprocessing.normalise(leaves(8, spec=spec))))
    return model.eval()


def tiny_model(seed=0, classes=10):
    """Its answer depends on the image, which a random network's hardly does."""
    torch.manual_seed(seed)
    model = settled(TinyResNet(classes))
    with torch.no_grad():
        model.fc.weight *= 10
        model.fc.bias -= model(torch.tensor(PREPROCESSING.normalise(leaves(16)))).mean(0)
    return model


def network_of(model, spec=SPEC, preprocessing=PREPROCESSING):
    return Network(model, OBJECTIVE, spec, preprocessing).eval()


def kept_gate(right, float_right, limits):
    return estimate(RightAnswers("top-1", right, float_right), limits, len(right))


def agreement_gate(same, limits):
    return estimate(Agreement("agreement", same), limits, len(same))


def logit_error(actual, expected):
    return relative_error({"logits": actual}, {"logits": expected})


def simulate(model, spec=SPEC, preprocessing=PREPROCESSING, **fields):
    program = capture(network_of(model, spec, preprocessing), spec)
    return Simulation(program, OBJECTIVE, width_rules(Recipe(**fields)))


def calibrated(model, spec=SPEC, preprocessing=PREPROCESSING, **fields):
    simulation = simulate(model, spec, preprocessing, **fields)
    calibrate(simulation, [torch.tensor(leaves(16, spec=spec))], "cpu")
    fit_weight_thresholds(simulation, "cpu")
    return simulation


def photo(name="china.jpg"):
    return Image.open(Path(str(files("sklearn"))) / "datasets" / "images" / name)


def encoded(image, format, **options):
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(buffer, format, **options)
    return buffer.getvalue()


def pyav():
    """Imported on use, so that the tests which need no video also run on a host without it."""
    need("av", "dev")
    return import_module("av")


def write_video(path, count=60, codec="libx264", options=None, times=None, size=(96, 64), matrix=None, **context):
    """Every frame differs clearly from its neighbours."""
    av = pyav()
    width, height = size
    scene = dead_leaves(InputSpec(height=height, width=width + 3 * count), seed=1)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=25, options=options or {}, width=width, height=height)
        if matrix:
            stream.set_display_rotation(*matrix[:1], hflip=matrix[1])
        for name, value in context.items():
            setattr(stream.codec_context, name, value)
        for index in range(count):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(scene[:, 3 * index : 3 * index + width]))
            frame.pts, frame.time_base = times[index] if times else index, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    if codec == "libsvtav1" and hasattr(os, "sched_setscheduler"):
        # As root it gives the calling thread real-time priority for good, which starves every other process.
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    return path


def write_frames(path, frames):
    av = pyav()
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=25, width=frames[0].shape[1], height=frames[0].shape[0])
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels))))
        container.mux(stream.encode())
    return path


def remux(source, target, shift=0, **options):
    """Copies the packets. A negative `shift`, in frames, makes an MP4 hide its first frames by an edit list."""
    av = pyav()
    with av.open(str(source)) as before, av.open(str(target), "w", options=options) as after:
        original = before.streams.video[0]
        stream, ticks = after.add_stream_from_template(original), round(shift / 25 / original.time_base)
        for packet in before.demux(original):
            if packet.size:
                packet.stream, packet.pts, packet.dts = stream, packet.pts + ticks, packet.dts + ticks
                after.mux(packet)
    return target


def all_frames(path):
    with pyav().open(str(path)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def eventually(condition):
    """Waits for another process or thread. The deadline only ends a test that would hang."""
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value


def run_python(*arguments, cwd=None, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=600)

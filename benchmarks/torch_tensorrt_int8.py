"""Takes real models after PACT through Torch-TensorRT, with stand-ins for the device, so it needs no GPU.

python benchmarks/torch_tensorrt_int8.py [MODEL ...]    # after `make test-tools`

For each model it compares the engine's layers with those that TensorRT builds from `gpu.onnx`, and the stored program
with the simulation. It then plants a fault in constant folding, which must leave no layer in int8.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from common import WORK, deploykit, sample

from deploykit import prepare_qat
from deploykit.common.bundle.probes import Probes
from deploykit.common.bundle.reader import Bundle
from deploykit.common.core.inputs import InputSpec
from deploykit.common.core.outputs import relative_error
from deploykit.common.datasets.generated import dead_leaves
from deploykit.compiler.graphs.capture import capture
from deploykit.compiler.quant.fake_quantized import for_torch_tensorrt

MODELS = ("resnet18.a1_in1k", "mobilenetv3_small_100.lamb_in1k")
ROOT = Path(__file__).resolve().parents[1]
TOOLS = Path(os.environ.get("DEPLOYKIT_TEST_TOOLS") or ROOT / "build/test-tools")
BRIEFLY = ("calibration.images=32", "calibration.held_out=8", "train.steps=4", "gate.repair=false")


def built(path: Path, *faults: str) -> dict:
    command = [sys.executable, "-m", "tests.runtime.engines.stand_in_gpu", path, "int8", *faults]
    with TemporaryDirectory() as cache:
        environment = os.environ | {
            "PYTHONPATH": f"{ROOT}{os.pathsep}{TOOLS / 'torch-tensorrt'}",
            "DEPLOYKIT_CACHE": cache,
        }
        run = subprocess.run(command, env=environment, capture_output=True, text=True)
    if run.returncode:
        sys.exit(run.stderr)
    return json.loads(run.stdout.splitlines()[-1])


def error_in_float32(model: str) -> float:
    """The stored program is float16 between its layers. In float32 it must round every value as the simulation does."""
    files = [sample(line.split()[0]) for line in sample("fit.txt").read_text().splitlines()[:4]]
    trained = prepare_qat(model, data=files, target="gpu", freeze_norms=True)
    optimizer = torch.optim.Adam(trained.parameters(), 1e-4)
    trained.train()(torch.randn(2, 3, 224, 224)).square().mean().backward()
    optimizer.step()
    simulation, spec = trained.eval().quantized.network, InputSpec(height=224, width=224)
    pixels = [torch.tensor(np.stack([dead_leaves(spec, seed) for seed in range(4)]))]
    # With the simulation's layout of weights, both take the same kernels.
    program = capture(for_torch_tensorrt(simulation).to(memory_format=torch.channels_last), spec).module()
    return relative_error(simulation.objective.run(program, pixels), simulation.quantized_outputs(pixels, "gpu"))


def in_words(layers: dict[str, int]) -> str:
    return ", ".join(f"{count} in {name}" for name, count in sorted(layers.items()))


def holds(model: str) -> bool:
    path = WORK / f"{model}-brief-pact-gpu"
    if not path.exists():
        few = WORK / "few.txt"
        few.write_text(
            "".join(f"{sample(line.split()[0])}\n" for line in sample("fit.txt").read_text().splitlines()[::8])
        )
        settings = [part for each in BRIEFLY for part in ("--set", each)]
        deploykit(
            "export", model, "--quant", "pact", "--target", "gpu", "--data", few, "--keep", 0, *settings, "-o", path
        )
    asked = (
        deploykit("compile", "-b", path, "--runtime", "tensorrt-rtx").splitlines()[-1].removeprefix("layers").strip()
    )
    ours, faulty, probes = built(path), built(path, "--fold-quantizers"), Probes.of(Bundle.open(path))
    exact, noise = error_in_float32(model), relative_error(probes.simulated["gpu"], probes.eager)
    errors = [f"{error:.2g}" for error in (exact, ours["error"], noise)]
    cells = [model, asked, in_words(ours["layers"]), in_words(faulty["layers"]), *errors]
    print(f"| {' | '.join(cells)} |", flush=True)
    return asked == in_words(ours["layers"]) and "int8" not in faulty["layers"] and exact < 1e-5


if __name__ == "__main__":
    layers = "Layers from ONNX | From the program | With the fault"
    print(f"| Model | {layers} | Error in float32 | As stored | Int8's own error |\n" + "|---" * 7 + "|")
    results = [holds(model) for model in sys.argv[1:] or MODELS]
    sys.exit(not all(results))

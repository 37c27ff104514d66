"""The cost of a PACT training step against a float step of the same model, taking turns in one run.

python benchmarks/pact_step.py
"""

import statistics
import time

import timm
import torch
from common import hardware

from deploykit.common.core.inputs import InputSpec
from deploykit.common.core.outputs import Meaning
from deploykit.common.core.preprocessing import Preprocessing
from deploykit.common.host.memory import keep_freed_memory
from deploykit.compiler.graphs.capture import capture
from deploykit.compiler.graphs.network import Network
from deploykit.compiler.objectives.classification import ClassificationObjective
from deploykit.compiler.quant.calibration import calibrate, fit_weight_thresholds
from deploykit.compiler.quant.layer import Norm
from deploykit.compiler.quant.simulation import Simulation
from deploykit.compiler.quant.widths import WidthRules, Widths
from deploykit.compiler.sources.cifar import CifarResNet

TURNS = 7


def measure(name: str, model: torch.nn.Module, side: int, rows: int, bits: int) -> None:
    spec = InputSpec(height=side, width=side)
    steps = Preprocessing(resize=(side, side), interpolation="bilinear", mean=(0.5,) * 3, std=(0.25,) * 3)
    pixels = torch.randint(256, (rows, *spec.shape), dtype=torch.uint8)
    objective = ClassificationObjective(Meaning("classification", 1000))
    program = capture(Network(model, objective, spec, steps).eval(), spec)
    simulation = Simulation(program, objective, WidthRules(Widths(bits, bits)))
    calibrate(simulation, [pixels[:4]], "cpu")
    fit_weight_thresholds(simulation, "cpu")
    for module in simulation.modules():
        if isinstance(module, Norm):
            module.live = True

    # The float step gets its fastest layout.
    images = torch.tensor(steps.normalise(pixels.numpy())).contiguous(memory_format=torch.channels_last)
    runs = {"float": (model.to(memory_format=torch.channels_last), images), "PACT": (simulation, pixels)}
    optimizers = {
        kind: torch.optim.AdamW(network.parameters(), 1e-6, foreach=True) for kind, (network, _) in runs.items()
    }
    seconds: dict[str, list[float]] = {kind: [] for kind in runs}
    for _ in range(TURNS + 1):
        for kind, (network, batch) in runs.items():
            start = time.perf_counter()
            with simulation.simulating("cpu"):
                network.train()(batch).logsumexp(1).mean().backward()
            optimizers[kind].step()
            optimizers[kind].zero_grad()
            seconds[kind].append(time.perf_counter() - start)
    plain, pact = (statistics.median(own[1:]) for own in seconds.values())
    print(
        f"{name}, {bits} bits, batch {rows}: float {plain * 1e3:.0f} ms, PACT {pact * 1e3:.0f} ms, {pact / plain:.2f}x"
    )


if __name__ == "__main__":
    keep_freed_memory()  # as the command line does
    print(hardware())
    measure("ResNet-20", CifarResNet(20), 32, 64, 2)
    measure("ResNet-18", timm.create_model("resnet18"), 224, 8, 8)

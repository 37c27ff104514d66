"""ResNet-50 on each runtime that this host has, against eager PyTorch, in float16 on a GPU and float32 on a CPU.

python benchmarks/engines.py [--device cuda:0]

Both sides start from uint8 pixels in host memory and end with logits there. The weights are random, so it needs no
download. Each runtime has a process of its own, in which it takes turns with eager PyTorch.
"""

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import timm
import torch

import deploykit
from deploykit.common.host.machine import Device
from deploykit.runtime.engines.registry import BEST_FIRST

TARGETS = {128: 1.3, 1: 3.0}
"""For each batch size, how many times as fast as eager PyTorch the `torch` runtime must be on a GPU."""
CPU_BATCH_SIZES = (8, 1)
TURNS = 3
SECONDS_A_TURN = 0.5

Run = Callable[[np.ndarray], np.ndarray]


def resnet50() -> torch.nn.Module:
    """Its batch norms get the statistics of its own activations, so that these stay within float16."""
    torch.manual_seed(0)
    model = timm.create_model("resnet50")
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            torch.nn.init.constant_(module.weight, 0.5 if module.weight.any() else 0.1)
            torch.nn.init.constant_(module.bias, 0.5)
    with torch.no_grad():
        model.train()(torch.nn.functional.interpolate(torch.randn(4, 3, 16, 16), 224, mode="bilinear"))
    return model.eval()


def eager(device: str) -> Run:
    """As a user would write it, with cuDNN free to choose its fastest kernels."""
    dtype = torch.float32 if device == "cpu" else torch.float16
    model = resnet50().to(device, dtype)
    mean, std = (255 * torch.tensor(model.pretrained_cfg[key]).to(device, dtype) for key in ("mean", "std"))
    torch.backends.cudnn.benchmark = True

    @torch.inference_mode()
    def run(pixels: np.ndarray) -> np.ndarray:
        normalised = (torch.from_numpy(pixels).to(device).to(dtype) - mean) / std
        return model(normalised.permute(0, 3, 1, 2).contiguous()).float().cpu().numpy()

    return run


def images_per_second(run: Run, pixels: np.ndarray, callers: int) -> float:
    def caller() -> int:
        calls = 0
        while not calls or time.perf_counter() < start + SECONDS_A_TURN:
            run(pixels)
            calls += 1
        return calls

    start = time.perf_counter()
    if callers == 1:  # on this thread, whose cuDNN plans are warm
        return len(pixels) * caller() / (time.perf_counter() - start)
    with ThreadPoolExecutor(callers) as pool:
        calls = sum(future.result() for future in [pool.submit(caller) for _ in range(callers)])
    return len(pixels) * calls / (time.perf_counter() - start)


def race(runtime: str, bundle: str, device: str) -> bool:
    """Prints a row for each batch size. Returns whether the answers were right and the targets were met."""
    try:
        predictor = deploykit.Predictor(bundle, runtime=runtime, frontend="cpu", device=device)
    except deploykit.UnavailableError as error:
        print(f"| {runtime} | skipped: {error} |")
        return runtime != "torch"
    peer, is_good = eager(device), True
    for rows in CPU_BATCH_SIZES if device == "cpu" else TARGETS:
        pixels = np.random.default_rng(0).integers(256, size=(rows, 224, 224, 3), dtype=np.uint8)
        expected = peer(pixels)
        error = np.linalg.norm(predictor.logits(pixels) - expected) / np.linalg.norm(expected)
        # Large batches are kept in flight two at a time, as `predict` does. A lone request waits for its answer.
        ours = partial(images_per_second, predictor.logits, pixels, callers=2 if rows > 1 else 1)
        turns = [(ours(), images_per_second(peer, pixels, callers=1)) for _ in range(TURNS)]
        rate, eager_rate = map(statistics.median, zip(*turns, strict=True))
        target = TARGETS[rows] if runtime == "torch" and device != "cpu" else 0
        verdict = f"{target} is {'met' if rate >= target * eager_rate else 'MISSED'}" if target else ""
        cells = f"{rate:.1f} | {eager_rate:.1f} | {rate / eager_rate:.2f} | {error:.1e} | {verdict}"
        print(f"| {runtime} | {predictor.precision} | {rows} | {cells} |", flush=True)
        is_good = is_good and error < 0.05 and rate >= target * eager_rate
    return is_good


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--race", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.race:
        sys.exit(0 if race(*options.race, options.device) else 1)

    names = [runtime.name for runtime in BEST_FIRST[Device.parse(options.device).kind]]
    names.sort(key=lambda name: name != "torch")  # first, in case the slow builds use up the time
    with TemporaryDirectory(prefix="deploykit-engines-") as folder:
        bundle = deploykit.export(resnet50(), quant="fp16", target="gpu", device="cpu", out=Path(folder, "bundle"))
        print("| runtime | precision | batch | images/s | eager images/s | ratio | relative error | target |")
        print("|---|---|---|---|---|---|---|---|", flush=True)
        command = [sys.executable, __file__, "--device", options.device, "--race"]
        statuses = [subprocess.run([*command, name, str(bundle)]).returncode for name in names]
    sys.exit(1 if any(statuses) else 0)


if __name__ == "__main__":
    main()

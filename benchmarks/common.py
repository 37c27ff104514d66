"""What the benchmarks share."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import IO

from deploykit.common.host import machine
from deploykit.common.host.cpu import cores

MODELS = ("resnet18.a1_in1k", "resnet50.a1_in1k")
WORK = Path(os.environ.get("DEPLOYKIT_BENCH_DIR", "build/benchmarks"))


def data_folder() -> Path:
    """The public data that docs/benchmarks.md describes."""
    if "DEPLOYKIT_TEST_DATA" not in os.environ:
        sys.exit("Set DEPLOYKIT_TEST_DATA to the folder that holds imagenet-sample/; see docs/benchmarks.md.")
    return Path(os.environ["DEPLOYKIT_TEST_DATA"])


def sample(name: str) -> Path:
    """A file of the ImageNet sample."""
    return data_folder() / "imagenet-sample" / name


def hardware() -> str:
    return f"{machine.hardware(machine.CPU)}, {cores()} cores"


def has_vnni() -> bool:
    return "vnni" in hardware() and "held to AVX2" not in hardware()


def deploykit(*arguments: object, **environment: str) -> str:
    """Runs the command line in a new process and returns its stdout."""
    command = [sys.executable, "-m", "deploykit", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True, check=True).stdout


# A child's `ru_maxrss` starts at its parent's, so the child reports its own peak.
_REPORTING_PEAK = """
import atexit, runpy, sys
atexit.register(lambda: print(*[line for line in open("/proc/self/status") if "VmHWM" in line], file=sys.stderr))
sys.argv.pop(0)
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
"""


def cost(module: str, *arguments: object, stdin: IO[bytes] | None = None) -> tuple[float, float]:
    """Seconds from start to exit, and peak megabytes, of `python -m MODULE`. Linux only."""
    command = [sys.executable, "-c", _REPORTING_PEAK, module, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
    start = time.perf_counter()
    run = subprocess.run(
        command, env=environment, stdin=stdin, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )
    if run.returncode:
        sys.exit(run.stderr)
    return time.perf_counter() - start, int(run.stderr.rpartition("VmHWM:")[2].split()[0]) / 1024


def bundle(model: str, quant: str, with_data: bool = True, target: str = "cpu") -> Path:
    """Exported once. Delete the work folder to export again."""
    path = WORK / f"{model}-{quant}{'' if with_data else '-no-data'}{'' if target == 'cpu' else '-gpu'}"
    if not path.exists():
        data = ["--data", sample("fit.txt")] if with_data and quant in ("ptq", "pact") else []
        deploykit("export", model, "--quant", quant, *data, "--target", target, "-o", path)
    return path


def top1(path: Path, *options: str, **environment: str) -> float:
    output = deploykit("eval", sample("check.txt"), "-b", path, "--json", *options, **environment)
    return float(json.loads(output)["top1"])


def listed(name: str) -> tuple[list[Path], list[int]]:
    rows = [line.rsplit(" ", 1) for line in sample(name).read_text().splitlines()]
    return [sample(file) for file, _ in rows], [int(label) for _, label in rows]

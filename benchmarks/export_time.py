"""`export --quant ptq` of ResNet-50 on 256 images, against ONNX export, NNCF and one evaluation of each model.

python benchmarks/export_time.py [time] [memory]
python benchmarks/export_time.py pact FOLDER

The second times `export --quant pact` without data, against the version of deploykit whose package is in FOLDER.
"""

import sys
import time
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from common import MODELS, cost, hardware, listed, top1
from versions import run_with, versions

MODEL, IMAGES = MODELS[1], 256
HELD_OUT = 48


def write_list(path: Path, source: str, count: int) -> Path:
    rows = islice(cycle(zip(*listed(source), strict=True)), count)
    path.write_text("".join(f"{file.absolute()} {label}\n" for file, label in rows))
    return path


def export(folder: Path, images: int, val: Path) -> tuple[float, float]:
    data = (
        "--data",
        write_list(folder / "data.txt", "fit.txt", images + HELD_OUT),
        "--set",
        f"calibration.images={images}",
    )
    return cost("deploykit", "export", MODEL, "--quant", "ptq", *data, "--val", val, "-o", folder / "bundle")


def compare_pact(folder: Path, other_version: str) -> None:
    for number, (name, source) in enumerate(versions([other_version]).items()):
        bundle, start = folder / str(number), time.perf_counter()
        run_with(source, "-m", "deploykit", "export", MODEL, "--quant", "pact", "-o", bundle)
        print(f"{name}: {time.perf_counter() - start:.0f} s, top-1 {top1(bundle):.1%}", flush=True)


if __name__ == "__main__":
    print(hardware())
    wanted = sys.argv[1:] or ["time", "memory"]
    with TemporaryDirectory() as name:
        folder = Path(name)
        val = write_list(folder / "val.txt", "check.txt", IMAGES)
        if wanted[0] == "pact":
            compare_pact(folder, wanted[1])
        if "time" in wanted:
            ours, theirs = (
                export(folder, IMAGES, val),
                cost("peers", MODEL, write_list(folder / "fit.txt", "fit.txt", IMAGES), val, folder / "peer"),
            )
            for who, (seconds, megabytes) in (("deploykit", ours), ("the peer", theirs)):
                print(f"{who}: {seconds:.0f} s, {megabytes:.0f} MB", flush=True)
        if "memory" in wanted:
            print(f"deploykit on {10 * IMAGES} images: {export(folder, 10 * IMAGES, val)[1]:.0f} MB")

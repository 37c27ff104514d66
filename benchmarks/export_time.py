"""`export --quant ptq` of ResNet-50 on 256 images, against ONNX export, NNCF and one evaluation of each model.

python benchmarks/export_time.py [time] [memory]
"""

import sys
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from common import MODELS, cost, hardware, listed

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


if __name__ == "__main__":
    print(hardware())
    wanted = sys.argv[1:] or ["time", "memory"]
    with TemporaryDirectory() as name:
        folder = Path(name)
        val = write_list(folder / "val.txt", "check.txt", IMAGES)
        if "time" in wanted:
            ours, theirs = (
                export(folder, IMAGES, val),
                cost("peers", MODEL, write_list(folder / "fit.txt", "fit.txt", IMAGES), val, folder / "peer"),
            )
            for who, (seconds, megabytes) in (("deploykit", ours), ("the peer", theirs)):
                print(f"{who}: {seconds:.0f} s, {megabytes:.0f} MB", flush=True)
        if "memory" in wanted:
            print(f"deploykit on {10 * IMAGES} images: {export(folder, 10 * IMAGES, val)[1]:.0f} MB")

"""Time from start to exit for one photo, and peak memory as the inputs grow, against the timm script. Linux only.

python benchmarks/memory.py [MODEL...]
python benchmarks/memory.py MODEL --bundle BUNDLE    for a bundle of that model, such as an accelerated one
"""

import argparse
import compileall
import statistics
from pathlib import Path

from common import MODELS, bundle, cost, hardware, listed, sample

import deploykit

TURNS = 5


def compare(model: str, exported: Path) -> None:
    files = listed("list.txt")[0]
    ours, theirs = ("deploykit", "predict", "-b", exported), ("timm_script", model)
    cost(*ours, *files[:64])  # fills the cache of engines
    turns = [(cost(*ours, files[0])[0], cost(*theirs, files[0])[0]) for _ in range(TURNS)]
    seconds, peer = map(statistics.median, zip(*turns, strict=True))
    print(f"{model}, one photo: {seconds:.2f} s against {peer:.2f} s, 1/{peer / seconds:.1f}")
    # The script's decoding workers are not counted, and it gets fewer files. Both favour it.
    peak, peer = cost(*ours, sample(""))[1], cost(*theirs, *files[:64])[1]
    print(f"{model}, 1,000 files: {peak:.0f} MB against {peer:.0f} MB, {peak / peer:.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--bundle", type=Path)
    given = parser.parse_args()
    print(hardware())
    compileall.compile_dir(deploykit.__path__[0], quiet=1)  # as pip does, but not for an editable install
    for model in given.models:
        compare(model, given.bundle or bundle(model, "ptq"))
    if not given.bundle:
        peak = cost("deploykit", "predict", "-b", bundle(given.models[0], "ptq"), *[sample("")] * 10)[1]
        print(f"{given.models[0]}, 10,000 files: {peak:.0f} MB")

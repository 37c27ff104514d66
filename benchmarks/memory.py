"""Time from start to exit for one photo, and peak memory as the inputs grow, against the timm script. Linux only.

python benchmarks/memory.py [MODEL...]
"""

import compileall
import statistics
import sys

from common import MODELS, bundle, cost, hardware, listed, sample

import deploykit

TURNS = 5

if __name__ == "__main__":
    print(hardware())
    compileall.compile_dir(deploykit.__path__[0], quiet=1)  # as pip does, but not for an editable install
    files = listed("list.txt")[0]
    for model in sys.argv[1:] or MODELS:
        ours, theirs = ("deploykit", "predict", "-b", bundle(model, "ptq")), ("timm_script", model)
        cost(*ours, files[0])  # warms the cache
        turns = [(cost(*ours, files[0])[0], cost(*theirs, files[0])[0]) for _ in range(TURNS)]
        seconds, peer = map(statistics.median, zip(*turns, strict=True))
        print(f"{model}, one photo: {seconds:.2f} s against {peer:.2f} s, 1/{peer / seconds:.1f}")
        # The script's decoding workers are not counted, and it gets fewer files. Both favour it.
        peak, peer = cost(*ours, sample(""))[1], cost(*theirs, *files[:64])[1]
        print(f"{model}, 1,000 files: {peak:.0f} MB against {peer:.0f} MB, {peak / peer:.2f}", flush=True)
    first = (sys.argv[1:] or MODELS)[0]
    peak = cost("deploykit", "predict", "-b", bundle(first, "ptq"), *[sample("")] * 10)[1]
    print(f"{first}, 10,000 files: {peak:.0f} MB")

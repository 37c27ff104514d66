"""Throughput and cold start of this checkout against another version of deploykit, taking turns on one bundle.

git worktree add ../old COMMIT
python benchmarks/versions.py FOLDER [BUNDLE...]

FOLDER holds the other version's `deploykit` package, whose dependencies must be installed: 0.1 also needs `pooch`.
Both versions must be able to read the bundles.
"""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

HERE = Path(__file__).resolve().parent
TURNS = 5

THROUGHPUT = """
import sys, time, deploykit
with deploykit.Predictor(sys.argv[1], device="cpu") as predictor:
    list(predictor.predict_many(sys.argv[2:18]))
    start = time.perf_counter()
    print(sum(1 for _ in predictor.predict_many(sys.argv[2:])) / (time.perf_counter() - start))
"""


def versions(other_folders: Sequence[str]) -> dict[str, Path]:
    """The folder of each version's package, by a name for the table."""
    for folder in other_folders:
        if not Path(folder, "deploykit").is_dir():
            sys.exit(f"{folder} holds no deploykit package.")
    return {"this checkout": HERE.parent} | {folder: Path(folder).resolve() for folder in other_folders}


def run_with(source: Path, *arguments: object) -> str:
    """Runs Python with that version of deploykit, and returns its stdout."""
    paths = [str(source), str(HERE), *filter(None, [os.environ.get("PYTHONPATH")])]
    command = [sys.executable, "-P", *map(str, arguments)]
    run = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)}, capture_output=True, text=True
    )
    if run.returncode:
        sys.exit(run.stderr)
    return run.stdout


def cold_start(source: Path, bundle: str, photo: Path) -> float:
    start = time.perf_counter()
    run_with(source, "-m", "deploykit", "predict", photo, "-b", bundle, "--device", "cpu")
    return time.perf_counter() - start


def main() -> None:
    from common import hardware, listed

    sources, files = versions(sys.argv[1:2]), listed("check.txt")[0][:200]
    print(hardware(), "| bundle | version | images/s | range | cold start, s | range |", "|---" * 6 + "|", sep="\n")
    for bundle in sys.argv[2:]:
        rates, starts = {name: [] for name in sources}, {name: [] for name in sources}
        for source in sources.values():
            cold_start(source, bundle, files[0])  # which fills the caches
        for _ in range(TURNS):
            for name, source in sources.items():
                rates[name].append(float(run_with(source, "-c", THROUGHPUT, bundle, *files)))
                starts[name] += [cold_start(source, bundle, files[0]) for _ in range(2)]
        for name in sources:
            rate = f"{statistics.median(rates[name]):.1f} | {min(rates[name]):.1f} to {max(rates[name]):.1f}"
            start = f"{statistics.median(starts[name]):.2f} | {min(starts[name]):.2f} to {max(starts[name]):.2f}"
            print(f"| {Path(bundle).name} | {name} | {rate} | {start} |", flush=True)


if __name__ == "__main__":
    main()

"""The work around a GPU, for each photo: planning its JPEG, batching, top-5 of 1,000 classes and a JSON line.

python benchmarks/overhead.py [FOLDER]

FOLDER holds the `deploykit` package of another version, which then takes turns with this one. DALI's `run` and ONNX
Runtime's are replaced by functions that return ready pixels and logits, so all that is timed is deploykit's own work.
"""

import os
import statistics
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
from versions import run_with, versions

BATCH, CLASSES, SIDE = 128, 1000, 8
TURNS = 3


def export(out: str) -> None:
    """The network is tiny, since it never runs."""
    import torch

    import deploykit

    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * SIDE * SIDE, CLASSES))
    settings = {"input_size": SIDE, "resize": SIDE, "interpolation": "bilinear", "mean": (0.5,) * 3, "std": (0.25,) * 3}
    deploykit.export(
        model, labels=[f"class {number}" for number in range(CLASSES)], max_batch=BATCH, out=out, **settings
    )


def take_no_time() -> None:
    import onnxruntime
    from nvidia.dali import Pipeline

    pixels = np.zeros((BATCH, SIDE, SIDE, 3), np.uint8)
    logits = np.random.default_rng(0).normal(0, 3, (BATCH, CLASSES)).astype(np.float32)

    def decode(_, encoded, **inputs):
        ready = pixels[: len(encoded)]
        return [SimpleNamespace(as_tensor=lambda: SimpleNamespace(shape=lambda: ready.shape, as_cpu=lambda: ready))]

    Pipeline.run = decode
    onnxruntime.InferenceSession.run = lambda _, names, inputs: [logits[: len(inputs["pixels"])]]


def measure(bundle: str) -> None:
    """Prints microseconds of CPU time, over all threads, for a photo in memory and for one in a file."""
    from deploykit import Predictor
    from deploykit.cli import output

    formats = getattr(output, "OutputFormat", None) or output.Format  # its name in deploykit 0.1
    folder = Path(os.environ["DEPLOYKIT_TEST_DATA"], "imagenet-sample")
    contents = {str(path): path.read_bytes() for path in sorted(folder.glob("*.JPEG"))}
    contents = {path: data for path, data in contents.items() if is_plain_jpeg(path, data)}
    predictor = Predictor(bundle, runtime="onnxruntime", frontend="dali", device="cpu")
    take_no_time()

    def microseconds(inputs: list) -> float:
        with Path(bundle).with_name("results.jsonl").open("w") as file, redirect_stdout(file):
            writer, start = output.ResultWriter(formats.jsonl), time.process_time()
            for result in predictor.predict_many(inputs):
                writer.write(result)
            return 1e6 * (time.process_time() - start) / len(inputs)

    print(*(min(microseconds(5 * list(inputs)) for _ in range(3)) for inputs in (contents.values(), contents)))


def is_plain_jpeg(path: str, data: bytes) -> bool:
    """A few of ImageNet's files are not. The CPU front end would really decode those."""
    from PIL import Image

    with Image.open(path) as image:
        return image.format == "JPEG" and image.mode in ("RGB", "L") and data.endswith(b"\xff\xd9")


def main() -> None:
    from common import hardware, sample

    sample("")
    sources = versions(sys.argv[1:])
    costs = {name: [] for name in sources}
    with TemporaryDirectory() as folder:
        bundle = str(Path(folder, "bundle"))
        run_with(list(sources.values())[-1], "-c", f"import overhead; overhead.export({bundle!r})")  # both can read it
        for _ in range(TURNS):
            for name, source in sources.items():
                output = run_with(source, "-c", f"import overhead; overhead.measure({bundle!r})")
                costs[name].append([float(number) for number in output.split()])
    print(hardware(), "| version | µs for a photo in memory | µs for a photo in a file |", "|---|---|---|", sep="\n")
    for name, turns in costs.items():
        in_memory, in_a_file = map(statistics.median, zip(*turns, strict=True))
        print(f"| {name} | {in_memory:.0f} | {in_a_file:.0f} |")


if __name__ == "__main__":
    main()

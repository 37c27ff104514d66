"""Top-1 in int8 as a fraction of float's, on each engine: fitted on fit.txt, and measured on check.txt.

python benchmarks/accuracy.py [MODEL ...]

The GPU's graph runs on ONNX Runtime's CPU provider. The last column is what answers by default, in whatever precision.
"""

import sys

import numpy as np
from common import bundle, hardware, sample
from zoo import Judge, engine_of

from deploykit.common.bundle.reader import Bundle
from deploykit.common.host.machine import CPU
from deploykit.runtime.engines.onnxruntime import OnnxRuntime

MODELS = ("mobilenetv3_small_100.lamb_in1k", "efficientnet_b0.ra_in1k", "resnet18.a1_in1k")
BUNDLES = {"`ptq`": ("ptq", True), "`pact`": ("pact", True), "`pact`, no data": ("pact", False)}


def row(opened: Bundle, judge: Judge) -> list[str]:
    engines = (
        engine_of(opened, "int8"),
        OnnxRuntime(opened.graph("cpu"), CPU),
        OnnxRuntime(opened.graph("gpu"), CPU),
        engine_of(opened),
    )
    cells = []
    for engine in engines:
        logits = [engine.run(batch)["logits"] for batch in np.array_split(judge.pixels, len(judge.pixels) // 4)]
        cells.append(f"{judge.kept({'logits': np.concatenate(logits)}):.1%}")
    cells[-1] += f" in {engines[-1].graph.kind.label}"
    return [str(len(opened.manifest.quantization.float_layers)), *cells]


if __name__ == "__main__":
    print(hardware(), end="\n\n")
    print("| Model | Bundle | Layers in float | OpenVINO | ONNX Runtime | The GPU's graph | By default |")
    for model in sys.argv[1:] or MODELS:
        judge = Judge(Bundle.open(bundle(model, "ptq")), sample("check.txt"))
        for title, kind in BUNDLES.items():
            print("|", " | ".join([model, title, *row(Bundle.open(bundle(model, *kind)), judge)]), "|", flush=True)

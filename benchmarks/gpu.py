"""On a GPU host: files to top-5 on each GPU runtime and front end, against eager timm in float16 and plain TensorRT.

python benchmarks/gpu.py [--rtx] [MODEL...]

A process can use only one TensorRT, so `--rtx` takes TensorRT for RTX in place of the other.
"""

import sys
from functools import partial

import numpy as np
import timm_script
import torch
from common import MODELS, WORK, bundle, hardware, listed
from peers import Top5
from throughput import predict, race

from deploykit import DeploykitError, Predictor
from deploykit.common.host import machine
from deploykit.common.host.cpu import cores

RUNS = (
    ("tensorrt", "ptq"),
    ("tensorrt", "fp16"),
    ("torch-tensorrt", "ptq"),
    ("torch-tensorrt", "fp16"),
    ("torch", "fp16"),
    ("onnxruntime", "fp16"),
    ("torchscript", "none"),
)
RTX_RUNS = (("tensorrt-rtx", "ptq"), ("tensorrt-rtx", "fp16"))


def plain_tensorrt(name: str) -> Top5:
    """torch's own ONNX export in float16, built and run by Polygraphy, behind timm's transform in a DataLoader."""
    from polygraphy.backend import trt

    model, path, rows = timm_script.load(name).cuda().half(), WORK / f"{name}-plain.onnx", 32
    example = torch.zeros(rows, *model.pretrained_cfg["input_size"]).cuda().half()
    torch.onnx.export(model, (example,), path, input_names=["x"], output_names=["y"], external_data=False)
    runner = trt.TrtRunner(trt.engine_from_network(trt.network_from_onnx_path(str(path), strongly_typed=True)))
    runner.activate()

    def run(paths):
        answers = []
        for batch in torch.utils.data.DataLoader(timm_script.Files(paths, model), rows, num_workers=cores()):
            logits = runner.infer({"x": np.resize(batch.half().numpy(), example.shape)})["y"][: len(batch)]
            answers += np.argsort(-logits)[:, :5].tolist()
        return answers

    return run


if __name__ == "__main__":
    if not machine.cuda().gpus:
        sys.exit(f"This benchmark needs a GPU: {machine.cuda().problem}.")
    print(hardware(), machine.cuda().gpus[0], sep="; ")
    use_rtx = "--rtx" in sys.argv
    for model in [name for name in sys.argv[1:] if name != "--rtx"] or MODELS:
        print(f"\n{model}\n")
        contenders = {
            "eager timm, float16": partial(timm_script.top5, timm_script.load(model).cuda().half(), batch_size=32)
        }
        for runtime, quant in RTX_RUNS if use_rtx else RUNS:
            for frontend in ("dali", "cpu"):
                try:
                    path = bundle(model, quant, target="gpu")
                    predictor = Predictor(path, runtime=runtime, frontend=frontend, device="cuda:0")
                except DeploykitError as error:
                    print(f"Not run: {error}")
                    continue
                contenders[f"{predictor.precision} on {runtime}, {frontend} front end"] = partial(predict, predictor)
        try:
            contenders["plain TensorRT, float16"] = plain_tensorrt(model)
        except Exception as error:  # Polygraphy has its own types, for a missing library too
            print(f"Plain TensorRT was not run: {error}")
        race(contenders, *listed("list.txt"))

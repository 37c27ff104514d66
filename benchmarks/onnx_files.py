"""Sends networks out through both of PyTorch's ONNX exporters, reads them back, and compares with ONNX Runtime.

python benchmarks/onnx_files.py [MODEL ...]

Each file has a batch that is fixed at 1. The module runs batches of 1 and 3, after `torch.export` has captured it
with a free batch, as an export does. The weights are random, since only the arithmetic is compared.
"""

import sys

import numpy as np
import onnxruntime
import timm
import torch
import torchvision
from common import WORK
from torch.utils._pytree import tree_leaves

from deploykit import load_graph
from deploykit.compiler.sources.quiet import quietly

SIDE = 64
MODELS = {
    "resnet18": lambda: timm.create_model("resnet18", zero_init_last=False),
    "mobilenetv3_small_100": lambda: timm.create_model("mobilenetv3_small_100"),
    "tf_efficientnet_b0": lambda: timm.create_model("tf_efficientnet_b0"),
    "convnext_atto": lambda: timm.create_model("convnext_atto", ls_init_value=1.0),
    "vit_tiny": lambda: timm.create_model("vit_tiny_patch16_224", img_size=SIDE, depth=3),
    "swin_tiny": lambda: timm.create_model(
        "swin_tiny_patch4_window7_224", img_size=SIDE, window_size=4, depths=[2] * 4
    ),
    "mobilevit_xxs": lambda: timm.create_model("mobilevit_xxs"),
    "shufflenet_v2": torchvision.models.shufflenet_v2_x0_5,
    "squeezenet": torchvision.models.squeezenet1_1,
    "lraspp": lambda: torchvision.models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None),
}


@torch.no_grad()
def settled(model: torch.nn.Module) -> torch.nn.Module:
    """Fits the batch norms to noise, or a deep random network gives the same output for every input."""
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
    model.train()(torch.randn(8, 3, SIDE, SIDE))
    return model.eval()


@torch.no_grad()
def error_of(model: torch.nn.Module, dynamo: bool) -> float:
    """Returns the largest difference from ONNX Runtime, as a fraction of the largest output."""
    path, images = WORK / "read_back.onnx", torch.randn(3, 3, SIDE, SIDE)
    with quietly():
        torch.onnx.export(model, (images[:1],), path, dynamo=dynamo, input_names=["x"], verbose=False)
        free_batch = ({0: torch.export.Dim.DYNAMIC},)
        captured = torch.export.export(load_graph(path), (images[:2],), dynamic_shapes=free_batch)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    expected = np.concatenate([session.run(None, {"x": image[None].numpy()})[0] for image in images])
    run = captured.module(check_guards=False)
    differences = [tree_leaves(run(images[:count]))[0].numpy() - expected[:count] for count in (1, 3)]
    return max(np.abs(each).max() for each in differences) / np.abs(expected).max()


if __name__ == "__main__":
    WORK.mkdir(parents=True, exist_ok=True)
    print("| Network | The TorchScript exporter | The torch.export exporter |\n|---|---|---|")
    for name in sys.argv[1:] or MODELS:
        torch.manual_seed(0)
        network = settled(MODELS[name]())
        print(f"| {name} | {error_of(network, dynamo=False):.0e} | {error_of(network, dynamo=True):.0e} |", flush=True)

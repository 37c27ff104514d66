"""Exports full-size networks of each family in float and int8, with random weights, and prints the parity errors.

python benchmarks/families.py [MODEL...]
"""

import sys
import tempfile
from pathlib import Path

import timm
import torch

import deploykit
from deploykit.common.bundle.reader import Bundle
from deploykit.common.core.inputs import InputSpec
from deploykit.common.datasets.generated import dead_leaves

FAMILIES = ("mobilenetv3_large_100", "efficientnet_b0", "densenet121", "convnext_tiny", "swin_tiny_patch4_window7_224")


def lively(name: str) -> torch.nn.Module:
    """As initialised, a network's branches are scaled to nothing and its answer ignores its input."""
    torch.manual_seed(0)
    model = timm.create_model(name, **({"ls_init_value": 0.3} if "convnext" in name else {}))
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    pixels = torch.stack([torch.tensor(dead_leaves(InputSpec(height=224, width=224), seed)) for seed in range(8)])
    with torch.no_grad():
        model.train()((pixels.permute(0, 3, 1, 2) / 255 - 0.45) / 0.225)
    return model.eval()


if __name__ == "__main__":
    for name in sys.argv[1:] or FAMILIES:
        with tempfile.TemporaryDirectory() as folder:
            settings = {"calibration.generated_images": 8}
            out = deploykit.export(lively(name), quant="ptq", set=settings, out=Path(folder, "bundle"))
            print(name)
            for check in Bundle.open(out).manifest.checks:
                if " graph " not in check.stage:
                    continue
                print(f"  {check.stage}: {check.error:.2g} (limit {check.limit:.2g})", flush=True)

"""Whether motion is learned: clips pan across photos, and the class is the direction.

python benchmarks/motion.py
"""

import json

import av
import numpy as np
import yaml
from common import WORK, deploykit, listed
from footage import write
from PIL import Image, ImageOps

DIRECTIONS = {"down": (1, 0), "left": (0, -1), "right": (0, 1), "up": (-1, 0)}
SIDE, SCENE, FRAMES = 32, 64, 8
ROOT = WORK.absolute() / "motion"


def make_clips(listing: str, for_each_photo: int, seed: int) -> str:
    """A clip's middle lies anywhere whatever its direction, so no set of frames gives that away without their order."""
    folder, random = ROOT / listing.removesuffix(".txt"), np.random.default_rng(seed)
    for number, file in enumerate([] if folder.exists() else listed(listing)[0]):
        scene = np.asarray(ImageOps.fit(Image.open(file).convert("RGB"), (SCENE, SCENE)))
        for name in random.permutation(list(DIRECTIONS))[:for_each_photo]:
            steps = (np.arange(FRAMES) - (FRAMES - 1) / 2)[:, None] * random.uniform(0.7, 2) * DIRECTIONS[name]
            corners = np.rint(random.uniform(8, SCENE - SIDE - 8, 2) + steps).astype(int)
            crops = (scene[top : top + SIDE, left : left + SIDE].copy() for top, left in corners)
            write(folder / name / f"{number}.mp4", map(av.VideoFrame.from_ndarray, crops), SIDE, SIDE, crf="15")
    return str(folder)


if __name__ == "__main__":
    fit, check = make_clips("fit.txt", 2, seed=0), make_clips("check.txt", 1, seed=1)
    for kind in ("tsm", "tsn"):
        recipe = {"model": f"{kind}:cifar_resnet20", "num_classes": 4, "data": fit, "sampling": {"segments": 4}}
        recipe |= {"resize": SIDE, "interpolation": "bilinear", "mean": [0.45] * 3, "std": [0.25] * 3}
        recipe["train"] = {"epochs": 4, "batch_size": 16, "lr": 0.003, "out": str(ROOT / kind)}
        (ROOT / f"{kind}.yaml").write_text(yaml.safe_dump(recipe))
        if not (ROOT / kind).exists():
            deploykit("train", ROOT / f"{kind}.yaml")
        out = ROOT / f"{kind}-bundle"
        deploykit("export", "--checkpoint", ROOT / kind / "best.pt", "--quant", "pact", "--data", fit, "-o", out)
        print(f"{kind}, int8 after PACT:", json.loads(deploykit("eval", check, "-b", out, "--json")), flush=True)

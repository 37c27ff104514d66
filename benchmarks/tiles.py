"""What tiles keep: YOLOX-nano's AP on mosaics of nine COCO photos, and a segmenter's pixels against the whole image.

python benchmarks/tiles.py [boxes] [masks]
"""

import json
import sys
from pathlib import Path

import numpy as np
from common import WORK, data_folder, deploykit
from PIL import Image

import deploykit as api

FOLDER = WORK / "tiles"
GREY = (114, 114, 114)


def mosaics(side: int, across: int) -> Path:
    """Writes the first 99 photos, each fitted to `side`, as COCO images of `across` by `across`."""
    source, folder = data_folder() / "coco", FOLDER / f"{across}x{side}"
    coco, files = json.loads((source / "instances.json").read_text()), {f.name: f for f in source.rglob("*.jpg")}
    folder.mkdir(parents=True, exist_ok=True)
    images, objects, size = [], [], across * side
    for number in range(99 // across**2):
        mosaic = Image.new("RGB", (size, size), GREY)
        for (row, column), entry in zip(np.ndindex(across, across), coco["images"][number * across**2 :], strict=False):
            photo = Image.open(files[Path(entry["file_name"]).name]).convert("RGB")
            scale = side / max(photo.size)
            mosaic.paste(photo.resize([round(each * scale) for each in photo.size]), (column * side, row * side))
            for each in (each for each in coco["annotations"] if each["image_id"] == entry["id"]):
                box = (np.multiply(each["bbox"], scale) + (column * side, row * side, 0, 0)).tolist()  # noqa: RUF005
                objects.append(each | {"image_id": number, "bbox": box, "area": box[2] * box[3]})
        mosaic.save(folder / f"{number}.jpg", quality=95)
        images.append({"id": number, "file_name": f"{number}.jpg", "width": size, "height": size})
    (folder / "instances.json").write_text(json.dumps(coco | {"images": images, "annotations": objects}))
    return folder / "instances.json"


def exported(name: str, *flags: object) -> Path:
    if not (FOLDER / name).exists():
        deploykit("export", *flags, "-o", FOLDER / name)
    return FOLDER / name


def boxes() -> None:
    yolox = (data_folder() / "models/yolox_nano.onnx", "--recipe", "yolox")
    plain, tiled = exported("plain", *yolox), exported("tiled", *yolox, "--tile")
    for side in (416, 640):
        runs = ((plain, mosaics(side, 1)), (plain, mosaics(side, 3)), (tiled, mosaics(side, 3)))
        single, shrunk, cut = (json.loads(deploykit("eval", data, "-b", each, "--json"))["ap"] for each, data in runs)
        print(f"Photos of {side}: AP {single:.1%} alone; in mosaics {shrunk:.1%} shrunk and {cut:.1%} in tiles")


def masks() -> None:
    """Compares with the same weights run on mosaics of nine CamVid frames in one piece."""
    camvid, run = data_folder() / "camvid", FOLDER / "run"
    if not (run / "best.pt").exists():
        settings = ("--set", "tile=true", "--set", "train.epochs=12", "--set", f"train.out={run}")
        deploykit("train", "camvid-fcn-resnet18", "--data", camvid / "train", *settings)
    frames = [np.asarray(Image.open(file).convert("RGB")) for file in sorted((camvid / "test/images").iterdir())]
    images = [np.vstack([np.hstack(frames[at + 18 * row :: 6][:3]) for row in range(3)]) for at in range(6)]
    images = [image[:1056] for image in images]  # a multiple of the network's stride
    weights = ("--checkpoint", run / "best.pt")
    with api.Predictor(exported("whole", *weights, "--input-size", 1056, 1440)) as predictor:
        whole = np.stack([predictor.predict(image).mask for image in images])
    for height, width, overlap in ((512, 512, 0.25), (512, 512, 0.5), (288, 384, 0.25)):
        flags = ("--input-size", height, width, "--tile-overlap", overlap)
        with api.Predictor(exported(f"{height}x{width}-{overlap}", *weights, *flags)) as predictor:
            same = np.mean(whole == [predictor.predict(image).mask for image in images])
        print(f"Tiles of {height}x{width} that overlap by {overlap}: {same:.2%} of the pixels equal the whole image's")


if __name__ == "__main__":
    for part in sys.argv[1:] or ("boxes", "masks"):
        {"boxes": boxes, "masks": masks}[part]()

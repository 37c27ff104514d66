"""For each page whose examples run: the files that it says the reader has, with a tiny model."""

from pathlib import Path
from shutil import copy, copytree

import torch
from PIL import Image

from tests import shapes
from tests.compiler.meaning.test_yolo import HEADS, ULTRALYTICS, as_onnx
from tests.support import PREPROCESSING, leaves, tiny_model, write_video

FLOWERS = ["daisy", "dandelion", "roses", "sunflowers", "tulips"]


def write_model(module, code, resize="T.Resize(36), T.CenterCrop(32)", mean=PREPROCESSING.mean, std=PREPROCESSING.std):
    Path("net.py").write_text(
        "from torchvision import transforms as T\n"
        "from tests.shapes import ColourDetector, colour_segmenter\n"
        "from tests.support import TinyResNet\n"
        f"def Net(): return {code}\n"
        f"val_transform = T.Compose([{resize}, T.ToTensor(), T.Normalize({mean}, {std})])\n"
    )
    torch.save(module.state_dict(), "best.pt")


def write_photos(outputs):
    """Writes a model and 40 photos, and returns each photo's path with the model's logits for it."""
    model = tiny_model(classes=outputs)
    write_model(model, f"TinyResNet({outputs}, named=False)")
    Path("photos").mkdir()
    pixels = leaves(40)
    paths = [Path(f"photos/{number}.png") for number in range(len(pixels))]
    for path, image in zip(paths, pixels, strict=True):
        Image.fromarray(image).resize((36, 36)).save(path)
    Image.fromarray(pixels[0]).save("photo.jpg")
    with torch.no_grad():
        return zip(paths, model(torch.tensor(PREPROCESSING.normalise(pixels))), strict=True)


def write_class_folders(names, labelled):
    for number, (path, label) in enumerate(labelled):
        for name in names:
            (folder := Path(("train", "val")[number % 2], name)).mkdir(parents=True, exist_ok=True)
        copy(path, folder.with_name(names[label]))
    copytree("val", "test")


def classifier():
    write_class_folders(FLOWERS, [(path, logits.argmax()) for path, logits in write_photos(len(FLOWERS))])
    write_video(Path("video.mp4"))


def three_kinds_of_model():
    classifier()
    pooled = torch.nn.Sequential(torch.nn.AvgPool2d(7), tiny_model()).eval()
    torch.onnx.export(pooled, (torch.zeros(1, 3, 224, 224),), "model.onnx", verbose=False)
    as_onnx(HEADS["yolov8"], Path("yolo11n.onnx"), task="detect", **ULTRALYTICS)


def binary():
    write_class_folders(["other", "rose"], [(path, int(logit > 0)) for path, logit in write_photos(1)])


def multilabel():
    lines = []
    for path, logits in write_photos(len(FLOWERS)):
        tags = [name for name, logit in zip(FLOWERS, logits, strict=True) if logit > 0]
        lines.append(f"{path},{'|'.join(tags)}")
    Path("tags.txt").write_text("\n".join(FLOWERS))
    Path("train.csv").write_text("\n".join(["path,tags", *lines[:20]]))
    Path("val.csv").write_text("\n".join(["path,tags", *lines[20:]]))


def write_shapes(module, code, names):
    write_model(module, code, f"T.Resize({shapes.SIZE})", shapes.HALF, shapes.HALF)
    Path("classes.txt").write_text("\n".join(names))
    shapes.write_scenes(Path("train"), 10)
    shapes.write_scenes(Path("val"), 10, first=10)
    copy("train/images/0.jpg", "photo.jpg")


def detector():
    write_shapes(shapes.ColourDetector(), "ColourDetector()", shapes.NAMES)
    copytree("train/images", "photos")
    copytree("val/images", "images")
    copy("val/coco.json", "instances.json")


def segmenter():
    write_shapes(shapes.colour_segmenter(), "colour_segmenter()", shapes.MASK_NAMES)


def regressor():
    lines = [",".join(map(str, [path, *(values + 0.3 * torch.randn(3)).tolist()])) for path, values in write_photos(3)]
    Path("train.csv").write_text("\n".join(["path,yaw,pitch,roll", *lines[:20]]))
    Path("val.csv").write_text("\n".join(["path,yaw,pitch,roll", *lines[20:]]))


BY_PAGE = {
    "README.md": three_kinds_of_model,
    "docs/walkthrough.md": classifier,
    "docs/classification.md": classifier,
    "docs/binary.md": binary,
    "docs/multilabel.md": multilabel,
    "docs/embeddings.md": classifier,
    "docs/detection.md": detector,
    "docs/segmentation.md": segmenter,
    "docs/regression.md": regressor,
}

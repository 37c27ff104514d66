"""`make demo`: exports the default model in int8, then classifies a photo and a video, or the file given."""

import shlex
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import av
from PIL import Image

WORK = Path("build/demo")
WIDTH, HEIGHT = 480, 400


def deploykit(*arguments: object) -> None:
    words = [str(argument) for argument in arguments]
    print(f"\n$ deploykit {shlex.join(words)}", flush=True)
    if status := subprocess.run([sys.executable, "-m", "deploykit", *words], check=False).returncode:
        sys.exit(status)


def film(photo: Path, video: Path) -> None:
    """Two seconds of H.264 that pan across the photo."""
    image = Image.open(photo)
    with av.open(video, "w") as container:
        stream = container.add_stream("libx264", rate=25, width=WIDTH, height=HEIGHT)
        for step in range(50):
            left = step * (image.width - WIDTH) // 49
            view = image.crop((left, 0, left + WIDTH, HEIGHT))
            container.mux(stream.encode(av.VideoFrame.from_image(view)))
        container.mux(stream.encode())


def main() -> None:
    WORK.mkdir(parents=True, exist_ok=True)
    inputs = [Path(name) for name in sys.argv[1:]]
    if missing := [path for path in inputs if not path.exists()]:
        sys.exit(f"There is no file {missing[0]}.")
    if not inputs:
        photos = Path(str(files("sklearn"))) / "datasets" / "images"
        film(photos / "china.jpg", WORK / "pan.mp4")
        inputs = [photos / "flower.jpg", WORK / "pan.mp4"]
    deploykit("export", "--recipe", "resnet50-int8", "-o", WORK / "bundle")
    deploykit("predict", *inputs, "-b", WORK / "bundle", "--topk", 5)


if __name__ == "__main__":
    main()

"""`make demo`: exports the default model in int8, then classifies a photo and a video, or the file given."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import av
from PIL import Image

WORK = Path("build/demo")
PHOTOS = Path(os.path.relpath(Path(__file__).with_name("photos")))
WIDTH, HEIGHT = 400, 300
WHY_TRUST = """
Those stage checks are why the next answers can be trusted. They show that each photo gets the pixels
that the model was trained on, and that each engine on this machine gives the outputs of the PyTorch
model, or of its simulation in int8. They do not show accuracy, since the demo has no labelled data.
With --val, export also measures that, and no engine that is shown to lose over 1% answers.
"""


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
        film(PHOTOS / "cat.jpg", WORK / "cat.mp4")
        inputs = [PHOTOS / "espresso.jpg", WORK / "cat.mp4"]
    deploykit("export", "--recipe", "resnet50-int8", "-o", WORK / "bundle")
    print(WHY_TRUST, end="")
    deploykit("predict", *inputs, "-b", WORK / "bundle", "--topk", 3)


if __name__ == "__main__":
    main()

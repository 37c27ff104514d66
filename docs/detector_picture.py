"""Makes docs/detector.webp: a video that pans across the example photos, as `predict --track --draw` draws it.

python docs/detector_picture.py BUNDLE    with the bundle of a detector of COCO's classes
"""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
from PIL import Image

DOCS = Path(__file__).parent
WIDTH, HEIGHT, FRAMES, RATE = 600, 250, 30, 10


def film(video: Path) -> None:
    photos = [Image.open(DOCS.parent / f"examples/photos/{name}.jpg") for name in ("cat", "espresso")]
    scene = np.hstack([photo.resize((photo.width * HEIGHT // photo.height, HEIGHT)) for photo in photos])
    with av.open(video, "w") as container:
        stream = container.add_stream("libx264", rate=RATE, width=WIDTH, height=HEIGHT)
        for angle in np.linspace(0, 2 * np.pi, FRAMES, endpoint=False):
            left = round((scene.shape[1] - WIDTH) * (1 + np.sin(angle)) / 2)
            container.mux(stream.encode(av.VideoFrame.from_image(Image.fromarray(scene[:, left : left + WIDTH]))))
        container.mux(stream.encode())


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        film(video := Path(folder, "pan.mp4"))
        command = [
            "predict",
            str(video),
            "-b",
            sys.argv[1],
            "--track",
            "--classes",
            "cat,cup",
            "--draw",
            f"{folder}/drawn",
        ]
        subprocess.run([sys.executable, "-m", "deploykit", *command], check=True)
        with av.open(f"{folder}/drawn/pan.mp4") as drawn:
            first, *others = (frame.to_image() for frame in drawn.decode(video=0))
    first.save(DOCS / "detector.webp", save_all=True, append_images=others, duration=1000 // RATE, quality=40)

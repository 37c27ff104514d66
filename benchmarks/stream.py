"""Peak memory of `predict - --window 1` on ten minutes of piped 720p video, against one minute.

python benchmarks/stream.py
"""

import subprocess

from common import MODELS, bundle, cost, hardware
from footage import hd_video

if __name__ == "__main__":
    print(hardware())
    path = bundle(MODELS[0], "ptq")
    for minutes in (1, 10):
        with subprocess.Popen(["cat", hd_video(60 * minutes, suffix=".ts")], stdout=subprocess.PIPE) as camera:
            seconds, megabytes = cost("deploykit", "predict", "-", "--window", 1, "-b", path, stdin=camera.stdout)
        print(f"{minutes} minutes: {seconds:.0f} s, {megabytes:.0f} MB", flush=True)

"""Installs Triton's server and Torch-TensorRT for the tests, in forms that run without a GPU.

python requirements/install_test_tools.py FOLDER    # then set DEPLOYKIT_TEST_TOOLS=FOLDER

Neither can go into the environment: each pins other versions of packages that it holds. It needs Linux on x86-64,
and Python 3.11 or 3.12.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

TOOLS = {
    "torch-tensorrt": ["torch-tensorrt-rtx==2.14.0", "dllist==2.0.0"],  # it must be of the installed torch's release
    "triton": ["nvidia-pytriton==0.7.0", "numpy==1.26.4"],  # with NumPy 2, its Python back end gets damaged inputs
}

if __name__ == "__main__":
    root = Path(sys.argv[1])
    for name, packages in TOOLS.items():
        shutil.rmtree(root / name, ignore_errors=True)
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", root / name, *packages]
        subprocess.run(command, check=True, env=os.environ | {"PIP_CONSTRAINT": ""})  # CI pins NumPy 2
    # These libraries run an engine, which deploykit does itself, and they link to another release of TensorRT.
    shutil.rmtree(root / "torch-tensorrt/torch_tensorrt/lib")

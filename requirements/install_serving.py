"""Makes a small virtual environment that runs bundles on a CPU, with OpenVINO and without torch.

python requirements/install_serving.py /opt/deploykit

It installs serving.txt without ONNX Runtime, which is the slower of the two CPU runtimes. It then removes the parts
of OpenVINO and NumPy that deploykit never loads. The environment has no pip of its own; add to it with
`pip --python /opt/deploykit install PACKAGE`.
"""

import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# uvicorn[standard] also brings another event loop, a file watcher, WebSockets and YAML.
REPLACED = {"onnxruntime": [], "uvicorn[standard]": ["uvicorn", "httptools"]}
OTHER_FORMATS = ("gguf", "jax", "paddle", "pytorch", "tensorflow*")
UNUSED = (
    "openvino/libs/*intel_[gn]pu*",
    "openvino/libs/cache.json",  # the GPU plugin's
    *(f"openvino/libs/*_{format}_frontend*" for format in OTHER_FORMATS),
    *(f"openvino/frontend/{format}" for format in OTHER_FORMATS),
    "openvino/include",
    *(f"numpy/{part}" for part in ("**/tests", "_core/_simd*", "_core/include", "distutils", "f2py")),
    "**/*.pyi",
)
# Bytecode is written only for what these import. The rest would take about 30 MB.
IMPORTS = """
import deploykit.cli, deploykit.common.host.libraries, deploykit.runtime.media.video
import deploykit.predictor, deploykit.runtime.serving.server
deploykit.cli.make_app()
deploykit.common.host.libraries.import_openvino()
"""


def requirements() -> list[str]:
    wanted = []
    for line in (ROOT / "requirements/serving.txt").read_text().splitlines():
        if not line.startswith("#"):
            wanted += REPLACED.get(line.partition(">=")[0], [line])
    return wanted


def main(folder: Path) -> None:
    if folder.exists() and any(folder.iterdir()):
        sys.exit(f"{folder} is not empty; name a new folder.")
    venv.create(folder, symlinks=sys.platform != "win32")
    install = [sys.executable, "-m", "pip", "--python", str(folder), "install", "--quiet", "--no-compile"]
    subprocess.run([*install, *requirements()], check=True)
    subprocess.run([*install, "--no-deps", str(ROOT)], check=True)
    packages = next(folder.rglob("site-packages"))
    for path in [path for pattern in UNUSED for path in packages.glob(pattern)]:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)  # it may have gone with its folder
    python = folder / ("Scripts" if sys.platform == "win32" else "bin") / "python"
    subprocess.run([python, "-I", "-c", IMPORTS], check=True)
    size = sum(path.stat().st_size for path in packages.rglob("*") if path.is_file())
    print(f"Installed deploykit in {folder}, in {size / 1e6:.0f} MB.")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))

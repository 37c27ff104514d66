"""Proves a GPU host: runs the `gpu` tests that it can, then the benchmark of its engines, and writes one report.

python benchmarks/prove_gpu.py [--wheels FOLDER] [--report FILE] [--rehearse]

It needs PyTorch and pytest, but no install of deploykit, no network, no data and no pretrained weights. This file uses
the standard library alone, so that it can say what else is missing.
"""

import argparse
import os
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]

# Each TensorRT has a process of its own, so that their libraries never meet.
TEST_GROUPS = {
    "PyTorch, ONNX Runtime and DALI": "not tensorrt",
    "TensorRT and Torch-TensorRT": "tensorrt and not rtx",
    "TensorRT for RTX": "rtx",
}
NO_TESTS_SELECTED = 5  # pytest's exit status

VERSIONS = """
import platform, torch
from importlib import metadata
from deploykit import __version__
from deploykit.common.host import cpu, machine
print(f"deploykit {__version__}, Python {platform.python_version()}, {platform.platform()}")
print(f"{cpu.cpu_name()}, {cpu.cores()} cores")
cuda = machine.cuda()
print(f"driver for CUDA {cuda.version}" if cuda.gpus else cuda.problem, *cuda.gpus, sep="\\n")
print(f"torch {torch.__version__}, built for CUDA {torch.version.cuda}")
wanted = ("onnx", "timm", "tensorrt", "torch-t", "torch_t", "cuda-bindings", "nvidia-dali", "nvidia-cudnn")
names = {each.name for each in metadata.distributions() if each.name.lower().startswith(wanted)}
print(*sorted(f"{name} {metadata.version(name)}" for name in names), sep="\\n")
raise SystemExit(0 if torch.cuda.is_available() else 7)
"""
NO_GPU = 7


@dataclass
class Proof:
    environment: dict[str, str]
    work: Path
    deadline: float
    sections: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)

    def python(self, *arguments: object, keep_seconds: float = 0) -> tuple[int | None, str]:
        """Returns the exit status, or None if time ran out, and the output. `keep_seconds` are left for later steps."""
        log = self.work / "output.txt"
        with log.open("w") as output:
            try:
                status = subprocess.run(
                    [sys.executable, *map(str, arguments)],
                    cwd=ROOT,
                    env=self.environment,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    timeout=max(1, self.deadline - keep_seconds - time.monotonic()),
                ).returncode
            except subprocess.TimeoutExpired:
                status = None
        return status, log.read_text(errors="replace").strip()

    def add(self, heading: str, text: str) -> None:
        print(f"{heading}\n{text}\n", flush=True)
        indented = "\n".join(f"    {line}" for line in text.splitlines())
        self.sections.append(f"## {heading}\n\n{indented}\n")


def install_wheels(proof: Proof, folder: Path) -> None:
    """They go into a temporary folder, so the host's own packages stay as they are."""
    wheels = sorted(folder.resolve().glob("*.whl"))
    if not wheels:
        sys.exit(f"There are no wheels in {folder}; docs/gpu.md says how to fetch them.")
    options = ("--no-index", "--no-deps", "--no-compile", "--target", proof.work / "wheels")
    status, output = proof.python("-m", "pip", "install", "--quiet", *options, *wheels)
    if status != 0:
        sys.exit(f"The wheels cannot be installed:\n{output}")


def record_versions(proof: Proof, rehearse: bool) -> None:
    status, output = proof.python("-c", VERSIONS)
    if status not in (0, NO_GPU):
        sys.exit(f"deploykit cannot be imported here; docs/gpu.md lists the wheels to give with --wheels.\n{output}")
    if status == NO_GPU and not rehearse:
        sys.exit(f"PyTorch sees no GPU here. With --rehearse, the same steps run on the CPU.\n{output}")
    proof.add("Versions", output)


def run_tests(proof: Proof, group: str, keep_seconds: float) -> int:
    """A rehearsal runs those of the tests that take their device from `gpu_or_rehearsal`. Returns how many passed."""
    files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in path.read_text()]
    results = proof.work / "results.xml"
    results.unlink(missing_ok=True)
    selection = ("-k", TEST_GROUPS[group], "-m", "gpu")
    options = ("-q", "-p", "no:cacheprovider", "--tb=short", f"--junitxml={results}")
    status, output = proof.python("-m", "pytest", *options, *selection, *files, keep_seconds=keep_seconds)

    cases = list(ElementTree.parse(results).iter("testcase")) if results.exists() else []
    skipped = Counter(each.get("message") for case in cases for each in case.iter("skipped"))
    failed = [case for case in cases if case.find("failure") is not None or case.find("error") is not None]
    passed = len(cases) - len(failed) - skipped.total()
    lines = [f"{passed} passed, {len(failed)} failed, {skipped.total()} skipped"]
    lines += [f"skipped {count}: {reason}" for reason, count in skipped.most_common()]
    if status not in (0, NO_TESTS_SELECTED):
        proof.faults.append(f"The tests of {group} {'ran out of time' if status is None else 'failed'}.")
        lines += ["", *output.splitlines()[-150:]]
    proof.add(f"Tests: {group}", "\n".join(lines))
    return passed


def run_benchmark(proof: Proof, rehearse: bool) -> None:
    status, output = proof.python("benchmarks/engines.py", "--device", "cpu" if rehearse else "cuda:0")
    if status != 0:
        proof.faults.append(f"The benchmark {'ran out of time' if status is None else 'failed or missed a target'}.")
    proof.add("Benchmark", output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--wheels", type=Path, help="a folder of wheels for the packages that this host lacks")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--rehearse", action="store_true", help="run the same steps on the CPU")
    parser.add_argument("--minutes", type=float, default=7.75, help="what is not done by then counts as a fault")
    options = parser.parse_args()

    start, seconds = time.monotonic(), 60 * options.minutes
    with TemporaryDirectory(prefix="deploykit-proof-") as folder:
        work = Path(folder)
        paths = [str(ROOT), str(work / "wheels"), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(paths),
            "PYTHONUNBUFFERED": "1",
            "HF_HUB_OFFLINE": "1",
            "DEPLOYKIT_CACHE": str(work / "cache"),
            "DEPLOYKIT_FAIL_ON_SKIP": "",
        }
        if options.rehearse:
            environment["DEPLOYKIT_REHEARSAL"] = "1"
        proof = Proof(environment, work, start + seconds)
        if options.wheels:
            install_wheels(proof, options.wheels)
        record_versions(proof, options.rehearse)
        passed = [run_tests(proof, group, keep_seconds=seconds / 3) for group in TEST_GROUPS]
        if not any(passed):
            proof.faults.append("No test passed.")
        run_benchmark(proof, options.rehearse)

    verdict = " ".join(proof.faults) or "Nothing failed."
    if options.rehearse:
        verdict = f"This is a rehearsal on a CPU, and proves nothing about a GPU. {verdict}"
    verdict += f" It took {time.monotonic() - start:.0f} seconds."
    options.report.parent.mkdir(parents=True, exist_ok=True)
    options.report.write_text("\n".join(["# GPU report\n", f"{verdict}\n", *proof.sections]), encoding="utf-8")
    print(f"{verdict} The report is {options.report}.")
    sys.exit(1 if proof.faults else 0)


if __name__ == "__main__":
    main()

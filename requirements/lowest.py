"""Prints each dependency pinned to its lower bound, for `make test-lowest`."""

import tomllib
from pathlib import Path

if __name__ == "__main__":
    for line in tomllib.loads(Path("pyproject.toml").read_text())["project"]["dependencies"]:
        if not line.startswith("torch"):  # `make test-torch` tries these
            print(line.replace(">=", "==", 1))

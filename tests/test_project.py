"""The docs' links lead somewhere, and the package says what it holds."""

import ast
import re
import tomllib
from pathlib import Path

from typer.main import get_command

import deploykit
from deploykit.cli import make_app
from deploykit.common.host.libraries import install_command
from deploykit.common.host.memory import peak_memory_bytes
from docs import api_reference
from tests.support import run_python

ROOT = Path(__file__).parents[1]


def commands(group):
    yield group
    for command in getattr(group, "commands", {}).values():
        yield from commands(command)


def test_every_command_has_an_example():
    assert [
        command.name for command in commands(get_command(make_app())) if "Example: deploykit" not in command.help
    ] == []


def test_help_imports_nothing_heavy():
    imported = run_python("-X", "importtime", "-m", "deploykit", "--help").stderr
    assert not re.search(r"\| +(torch|numpy|openvino|av|fastapi|PIL)$", imported, re.MULTILINE)


def test_links_in_the_docs_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            headings = re.findall(r"^#+ (.*)$", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], (
                page.name,
                anchor,
            )


def test_the_serving_list_has_the_bounds_of_the_package():
    declared = {
        line.partition(";")[0]
        for line in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    }
    assert {line for line in (ROOT / "requirements/serving.txt").read_text().splitlines() if line[0] != "#"} < declared


def test_the_public_api_is_what_was_promised():
    errors = {f"{kind}Error" for kind in ("Deploykit", "Bundle", "Gate", "Input", "Model", "Unavailable", "Usage")}
    functions = {"export", "evaluate", "verify", "bench", "train", "pack", "prepare_qat", "load_graph"}
    results = {"Result", "Prediction", "Evaluation", "Verification", "Benchmark", "TrainingResult", "PackedBundle"}
    assert set(deploykit.__all__) == errors | functions | results | {"Predictor", "Limits", "__version__"}


def test_each_lazy_name_is_the_one_that_a_type_checker_sees():
    tree = ast.parse(Path(deploykit.__file__).read_text())
    (for_checkers,) = (node for node in tree.body if isinstance(node, ast.If))
    declared = {alias.name: node.module for node in for_checkers.body for alias in node.names}
    lazy = set(deploykit.__all__) - vars(deploykit).keys()
    assert {name: getattr(deploykit, name).__module__ for name in lazy} == declared


def test_the_api_reference_is_current_and_names_all_that_is_public():
    page = api_reference.page()
    assert page == (ROOT / "docs/api.md").read_text(), "run `python docs/api_reference.py`"
    assert set(re.findall(r"^### (.*)$", page, re.MULTILINE)) == set(deploykit.__all__) - {"__version__"}


def package_names(requirements):
    return {re.match(r"[\w-]+", line)[0] for line in requirements}


def test_advice_to_install_names_our_own_requirements_and_needs_no_clone():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    serving = (ROOT / "requirements/serving.txt").read_text().splitlines()
    exporting = package_names(project["dependencies"]) - package_names(line for line in serving if line[0] != "#")
    assert set(install_command("yaml").split()[2:]) == exporting - {"onnxruntime-gpu"}
    for file in ROOT.glob("deploykit/**/*.py"):
        assert not re.search(r"pip install \W?\.", file.read_text()), file


def test_peak_memory_is_known_where_the_kernel_leaves_its_line_out(monkeypatch):
    monkeypatch.setattr(Path, "read_text", lambda *_, **__: "Name: python\nVmRSS: 5 kB\n")
    assert peak_memory_bytes() > 10**7


def test_the_files_that_the_docs_name_exist():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for path in re.findall(r"`(\w+/[\w/]+\.py)`", page.read_text()):
            is_example = path.endswith("/mine.py")
            assert is_example or (ROOT / path).exists() or (ROOT / "deploykit" / path).exists(), (page.name, path)

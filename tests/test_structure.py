"""Rules of the design that import-linter cannot express."""

import ast
from pathlib import Path

from tests.support import run_python

PACKAGE = Path(__file__).parents[1] / "deploykit"
READS_MEANING = {"softmax", "log_softmax", "sigmoid", "argmax", "argsort", "argpartition", "topk"}


def calls_that_read_meaning(source):
    called = (node.func for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call))
    return {getattr(function, "attr", getattr(function, "id", None)) for function in called} & READS_MEANING


def test_only_tasks_and_objectives_take_a_softmax_or_an_argmax():
    assert calls_that_read_meaning("best = softmax(logits).argmax(1)") == {"softmax", "argmax"}
    allowed = ("tasks", "objectives", "graph_files")  # the last holds ONNX's operators, which are the model itself
    files = (file for file in PACKAGE.rglob("*.py") if file.parent.name not in allowed)
    found = {file.name: calls for file in files if (calls := calls_that_read_meaning(file.read_text()))}
    assert found == {"samplers.py": {"argsort"}}  # it orders a dataset's rows, and sees no model


def test_a_float_export_does_not_import_the_training_loop(tmp_path):
    script = (
        "import sys, deploykit; from tests.support import tiny_model\n"
        "deploykit.export(tiny_model(), out=sys.argv[1])\n"
        "print('deploykit.compiler.training.loop' in sys.modules)"
    )
    run = run_python("-c", script, tmp_path / "bundle", cwd=PACKAGE.parent)
    assert run.stdout == "False\n", run.stderr

"""A message names a setting as its reader types it."""

import ast
import re
from pathlib import Path

import pytest

from deploykit.spelling import flag, on_command_line, override

PACKAGE = Path(__file__).parents[1] / "deploykit"


@pytest.mark.parametrize(
    ("spell", "in_python", "in_a_shell"),
    [
        (lambda: flag("num_classes"), "`num_classes`", "--num-classes"),
        (lambda: flag("num_classes", 1), "`num_classes=1`", "--num-classes 1"),
        (lambda: flag("quant", "ptq"), '`quant="ptq"`', "--quant ptq"),
        (lambda: flag("strict", True), "`strict=True`", "--strict"),
        (lambda: flag("pad_colour", (9, 8, 7)), "`pad_colour=(9, 8, 7)`", "--pad-colour 9 8 7"),
        (lambda: flag("mean", like="R G B"), "`mean=(R, G, B)`", "--mean R G B"),
        (lambda: flag("rename", r"^a\.=b."), r'`rename="^a\\.=b."`', r"--rename '^a\.=b.'"),
        (lambda: override("a=1", "b=2"), '`set=["a=1", "b=2"]`', "--set a=1 --set b=2"),
    ],
)
def test_python_gets_keywords_and_the_command_line_gets_flags(spell, in_python, in_a_shell):
    with on_command_line():
        assert spell() == in_a_shell
    assert spell() == in_python


def calls_in(node):
    calls = (each for each in ast.walk(node) if isinstance(each, ast.Call))
    return [call for call in calls if getattr(call.func, "id", None) in ("flag", "override")]


def test_every_setting_that_is_named_is_a_flag_and_is_spelled_only_when_it_is_shown(cli):
    named = set()
    for file in PACKAGE.rglob("*.py"):
        tree = ast.parse(file.read_text())
        assert not [node for node in tree.body if isinstance(node, ast.Assign) and calls_in(node)], file
        names = (call.args[0] for call in calls_in(tree) if call.func.id == "flag")
        named |= {name.value for name in names if isinstance(name, ast.Constant)}
    commands = ("export", "train", "predict", "eval", "verify", "bench", "pack")
    helps = " ".join(cli(command, "--help").out for command in commands)
    assert len(named) > 30
    assert named <= {name.replace("-", "_") for name in re.findall(r"--([a-z-]+)", helps)}

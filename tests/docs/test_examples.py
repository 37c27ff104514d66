"""The examples of the README, the walk-through and the task pages run, and those of the other pages parse."""

import ast
import re
import shlex
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from typer.main import get_command

from deploykit.cli import make_app
from deploykit.common.config.recipes import build_recipe
from tests.docs.folders import BY_PAGE
from tests.server import serving

ROOT = Path(__file__).parents[2]
PAGES = [str(page.relative_to(ROOT)) for page in (*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md")))]
BLOCK = re.compile(r"^(<!-- Too slow.*?-->\n)?```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def blocks(page, with_slow=False):
    """Yields the language and the text of each block of code."""
    for is_slow, language, text in BLOCK.findall((ROOT / page).read_text()):
        if with_slow or not is_slow:
            yield language, text


def commands(text):
    lines = text.replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


class Reader:
    """Types a page's commands. A server that the page starts stays open until `stack` closes."""

    def __init__(self, cli, stack):
        self.cli, self.stack = cli, stack
        self.port = None
        self.commands_run = 0

    def type(self, program, *words):
        if program == "make":
            assert re.search(rf"^{words[0]}:", (ROOT / "Makefile").read_text(), re.MULTILINE)
        elif program == "curl":
            words = [word.replace("localhost:8000", f"127.0.0.1:{self.port}") for word in words]
            answer = subprocess.run(["curl", "--noproxy", "*", *words], capture_output=True, check=True)
            assert b"predictions" in answer.stdout
        elif (program, *words[:2]) == ("deploykit", "serve", "-b"):
            self.port = self.stack.enter_context(serving(Path(words[2]).resolve(), *words[3:])).port
        else:
            assert program == "deploykit"
            run = self.cli(*words)
            assert run.status == 0, run.err
            self.commands_run += 1


@pytest.mark.parametrize("page", BY_PAGE)
def test_a_reader_can_follow_the_page(page, cli):
    BY_PAGE[page]()
    with ExitStack() as stack:
        reader = Reader(cli, stack)
        for language, text in blocks(page):
            if language == "python":
                exec(text, {})
            elif language == "sh":
                for words in commands(text):
                    reader.type(*words)
    assert reader.commands_run >= 3


def parse(words):
    """Raises an error for a command or a flag that does not exist, or for a `--set` of an unknown field."""
    command = get_command(make_app())
    while words and hasattr(command, "commands"):
        command, words = command.commands[words[0]], words[1:]
    with command.make_context("deploykit", list(words)) as context:
        build_recipe(None, {}, context.params.get("settings") or ())


@pytest.mark.parametrize("page", PAGES)
def test_the_commands_and_the_python_of_a_page_parse(page):
    for language, text in blocks(page, with_slow=True):
        if language == "python":
            ast.parse(text)
        elif language == "sh":
            for words in commands(text):
                if "deploykit" in words and words[0] != "docker":
                    parse(words[words.index("deploykit") + 1 :])


@pytest.mark.parametrize("line", ["exprot", "export --qunat ptq", "export --set gate.keptt=0.9"])
def test_a_mistyped_example_would_be_noticed(line):
    with pytest.raises(Exception, match=r"exprot|qunat|keptt"):
        parse(line.split())

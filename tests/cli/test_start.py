import pytest

from tests.support import run_python

CTRL_C_AT_IMPORT = """
import signal, sys
module = sys.argv.pop(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it

def interrupt(event, arguments):
    if event == "import" and arguments[0] == module:
        signal.raise_signal(signal.SIGINT)

sys.addaudithook(interrupt)
from deploykit.cli import main
main()
"""


@pytest.mark.parametrize("module", ["deploykit.cli.output", "typer", "deploykit.runtime.inference.streaming"])
def test_ctrl_c_during_the_imports_exits_130_quietly(module):
    run = run_python("-c", CTRL_C_AT_IMPORT, module, "predict", "--help")
    assert run.stderr == ""
    assert run.returncode == 130


def test_the_list_of_commands_needs_neither_numpy_nor_the_schema():
    script = (
        "import sys; from deploykit.cli import make_app\n"
        "make_app()(['--help'], standalone_mode=False)\n"
        "sys.exit(bool({'numpy', 'pydantic'} & sys.modules.keys()))"
    )
    run = run_python("-c", script)
    assert (run.returncode, run.stderr) == (0, "")
    assert "export" in run.stdout

"""The command line. Each command imports what it needs when it runs, so that `--help` and `predict` start fast."""

import atexit
import gc
import io
import logging
import os
import signal
import sys
from importlib import import_module
from typing import Annotated

import typer

from deploykit.cli.options import Command
from deploykit.cli.output import StderrHandler
from deploykit.errors import DeploykitError
from deploykit.host.libraries import install_command
from deploykit.version import __version__

log = logging.getLogger("deploykit")

# In the order of `--help`, which lists the group `recipes` last.
_COMMANDS = (
    *("export", "predict", "eval", "verify", "bench", "serve", "triton"),
    *("train", "compile", "inspect", "recipes", "regress", "doctor"),
)


def make_app(wanted: str = "") -> typer.Typer:
    """Builds the command line. If `wanted` names a command, only that is added: Typer builds a parser for each."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_options)
    names = (wanted,) if wanted in _COMMANDS else _COMMANDS
    for name in names:
        python_name = "evaluate" if name == "eval" else name
        module = import_module(f"deploykit.cli.{python_name}")
        if name == "recipes":
            app.add_typer(module.app, name=name)
        elif name == "predict":
            app.command(name, cls=module.PredictCommand)(module.predict)
        else:
            app.command(name, cls=Command)(getattr(module, python_name))
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"deploykit {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """From a PyTorch vision checkpoint to a fast, checked deployment.

    Example: deploykit export --quant pact && deploykit predict video.mp4
    """


def _skip_last_collection() -> None:
    if "torch" not in sys.modules:  # its compiler would report each of its own objects as a leak
        gc.freeze()


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a label must not crash a terminal that cannot show it
    # Imports make many objects that all stay. Collecting among them, now and again at exit, only delays the answer.
    gc.set_threshold(20_000)
    atexit.register(_skip_last_collection)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's threads would spin as it loads, and are never used
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # looking for them reads every package's metadata
    log.handlers = [StderrHandler()]
    log.setLevel(logging.INFO)
    log.propagate = False
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # unwinds, so that work is cleaned up
    try:
        make_app(*sys.argv[1:2])(prog_name="deploykit")
    except DeploykitError as error:
        if os.environ.get("DEPLOYKIT_DEBUG"):
            raise
        log.error("%s", error)
        sys.exit(error.exit_code)
    except ModuleNotFoundError as error:  # as on a host that has the serving requirements only
        if os.environ.get("DEPLOYKIT_DEBUG"):
            raise
        log.error("This command needs %s, which is not installed; run `%s`.", error.name, install_command(error.name))
        sys.exit(1)
    except MemoryError:
        log.error("There is not enough memory; use less data or a smaller batch, or a larger machine.")
        sys.exit(1)
    except OSError as error:  # such as a folder that may not be read
        cause = error.strerror or error
        if error.filename:
            log.error("%s: %s.", cause, error.filename)
        else:
            log.error("%s.", cause)
        sys.exit(1)

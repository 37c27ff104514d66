"""Sets the process up for a command, and turns the errors that users can fix into a message and an exit status."""

import atexit
import gc
import io
import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from deploykit.cli.output import StderrHandler
from deploykit.common.host.libraries import install_command
from deploykit.errors import DeploykitError
from deploykit.spelling import on_command_line

log = logging.getLogger("deploykit")


def _skip_last_collection() -> None:
    if "torch" not in sys.modules:  # its compiler would report each of its own objects as a leak
        gc.freeze()


def set_up_process() -> None:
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


@contextmanager
def exiting_on_error() -> Iterator[None]:
    try:
        with on_command_line():
            yield
    except DeploykitError as error:
        if os.environ.get("DEPLOYKIT_DEBUG"):
            raise
        log.error("%s", str(error).removesuffix(error.example))  # the log escapes the ends of lines
        if error.example:
            print(error.example, file=sys.stderr)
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
        where = f": {error.filename}" if error.filename else ""
        log.error("%s%s.", error.strerror or error, where)
        sys.exit(1)

"""The command line. Each command imports what it needs when it runs, so that `--help` and `predict` start fast.

This file imports next to nothing at its top, because Ctrl-C prints a traceback until `main` has begun.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import typer

_INTERRUPTED = 130

# In the order of `--help`, which lists the group `recipes` last.
_COMMANDS = (
    *("export", "predict", "eval", "verify", "review", "bench", "pack", "serve", "triton"),
    *("train", "compile", "inspect", "recipes", "regress", "doctor"),
)


def make_app(wanted: str = "") -> "typer.Typer":
    """Builds the command line. If `wanted` names a command, only that is added: Typer builds a parser for each."""
    import typer

    from deploykit.cli.options import Command, global_options

    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(global_options)
    names = (wanted,) if wanted in _COMMANDS else _COMMANDS
    for name in names:
        python_name = "evaluate" if name == "eval" else name
        module = import_module(f"deploykit.cli.{python_name}")
        if name == "recipes":
            app.add_typer(module.app, name=name)
        else:
            kind = getattr(module, f"{name.title()}Command", Command)
            app.command(name, cls=kind)(getattr(module, python_name))
    return app


def main() -> None:
    try:
        if sys.argv[1:2] == ["serve"]:  # before the slow imports, since a roll-out may come at any moment
            from deploykit.common.host.hangups import note_hangups

            note_hangups()
        from deploykit.cli.process import exiting_on_error, set_up_process

        set_up_process()
        with exiting_on_error():
            make_app(*sys.argv[1:2])(prog_name="deploykit")
    except KeyboardInterrupt:  # during the imports; once a command runs, Typer does the same
        sys.exit(_INTERRUPTED)

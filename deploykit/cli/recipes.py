"""`deploykit recipes`."""

import json
import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option, Typer

from deploykit.cli.output import print_table, print_text
from deploykit.errors import UsageError

log = logging.getLogger(__name__)
app = Typer(rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def recipes(context: Context) -> None:
    """List, copy and validate recipes.

    Example: deploykit recipes copy cifar10-resnet20 mine.yaml
    """
    if context.invoked_subcommand is None:
        list_recipes()


@app.command("list")
def list_recipes() -> None:
    """List the shipped recipes.

    Example: deploykit recipes list
    """
    from deploykit.common.config.recipes import build_recipe, shipped_recipes

    print_table([(name, build_recipe(path).description) for name, path in shipped_recipes().items()])


@app.command()
def copy(
    name: Annotated[str, Argument(help="A shipped recipe.")],
    destination: Annotated[Path, Argument(help="A new file, or a folder.")] = Path(),
) -> None:
    """Copy a shipped recipe, to edit it.

    Example: deploykit recipes copy cifar10-resnet20 mine.yaml
    """
    from deploykit.common.config.recipes import find_recipe

    source = find_recipe(name)
    target = destination / source.name if destination.is_dir() else destination
    try:
        with target.open("xb") as file:
            file.write(source.read_bytes())
    except FileExistsError as error:
        raise UsageError(f"{target} exists and is left alone; name another file.") from error
    print_text(target)


@app.command()
def validate(
    names: Annotated[list[str], Argument(metavar="RECIPE...", help="Files, or shipped recipes.")],
    show: Annotated[bool, Option("--show", help="Print each as JSON, with its includes resolved.")] = False,
) -> None:
    """Check the keys and values of recipes, without loading a model.

    Example: deploykit recipes validate mine.yaml
    """
    from deploykit.common.config.recipes import build_recipe

    failed = False
    for name in names:
        try:
            recipe = build_recipe(name)
        except UsageError as error:
            log.error("%s", error)
            failed = True
            continue
        if show:
            print(json.dumps(recipe.model_dump(mode="json", exclude_unset=True)))
        else:
            print_text(f"{name}: valid")
    raise Exit(UsageError.exit_code if failed else 0)

"""Lists what programs can rely on, one fact to a line. It uses only the public API, so it runs on any release.

At a release, record it with `python -m tests.released.surface > tests/released/VERSION.txt`.
"""

import inspect
import json
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from typer.main import get_command

import deploykit
from deploykit.cli import make_app
from tests.server import serving

FROZEN = Path(__file__).parents[1] / "formats" / "1"
JSON_COMMANDS = (
    "predict photo.png missing.png --format jsonl",
    "eval data.npz --by-class --confusions 9 --json",
    "verify data.npz --json",
    "inspect bundle --json",
    "inspect none.pt --json",
    "inspect cascade --json",
    "predict photo.png -b cascade --format jsonl",
    "bench --runtime onnxruntime --seconds 0.01 --json",
    "doctor --json",
)


def python_facts():
    for name in deploykit.__all__:
        yield f"name {name}"
        value = getattr(deploykit, name)
        if inspect.isclass(value):
            yield from class_facts(name, value)
        elif callable(value):
            yield from signature_facts(name, value)


def class_facts(name, kind):
    for base in kind.__mro__[1:]:
        if base.__name__ in deploykit.__all__ or base.__module__ == "builtins":
            yield f"class {name} is a {base.__name__}"
    if hasattr(kind, "exit_code"):
        yield f"class {name} exits with {kind.exit_code}"
    for member, function in inspect.getmembers(kind, inspect.isfunction):
        if member in ("__init__", "__enter__", "__exit__") or not member.startswith("_"):
            yield f"name {name}.{member}"
            yield from signature_facts(f"{name}.{member}", function)


def signature_facts(name, function):
    parameters = inspect.signature(function).parameters.values()
    required = [each.name for each in parameters if each.default is each.empty and "VAR" not in each.kind.name]
    yield f"call {name} requires ({', '.join(required)})"
    for position, parameter in enumerate(parameters):
        if parameter.kind is parameter.VAR_KEYWORD:
            yield f"call {name} takes any keyword"
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
            yield f"call {name} takes {parameter.name}{default}"
            if parameter.kind is not parameter.KEYWORD_ONLY:
                yield f"call {name} takes {parameter.name} at {position}"


def command_facts(command, name="deploykit"):
    yield f"command {name}"
    for parameter in command.params:
        for spelling in parameter.opts:
            values = "no value" if getattr(parameter, "is_flag", False) else f"{parameter.nargs} values"
            yield f"command {name} takes {spelling} with {values}"
    for inner_name, inner in getattr(command, "commands", {}).items():
        yield from command_facts(inner, f"{name} {inner_name}")


def keys_of(value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from keys_of(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from keys_of(item, f"{path}.{key}")


def json_facts(folder):
    for command in JSON_COMMANDS:
        words = [sys.executable, "-m", "deploykit", *command.split()]
        for line in subprocess.run(words, cwd=folder, capture_output=True, text=True).stdout.splitlines():
            yield from (f"json `{command}` has {key}" for key in keys_of(json.loads(line)))


def route_facts(folder):
    with serving(folder / "bundle") as server:
        for route, methods in server.request("/openapi.json").json["paths"].items():
            yield from (f"route {method.upper()} {route}" for method in methods)
        requests = {"/predict": (folder / "photo.png").read_bytes(), "/v2": None, "/v2/models/model": None}
        for route, body in requests.items():
            yield from (f"route {route} answers {key}" for key in keys_of(server.request(route, body).json))


def surface():
    facts = {*python_facts(), *command_facts(get_command(make_app()))}
    with TemporaryDirectory() as temporary:
        folder = shutil.copytree(FROZEN, Path(temporary, "frozen"))
        shutil.copytree(FROZEN.with_name("2") / "packed/cascade", folder / "cascade")
        return facts | {*json_facts(folder), *route_facts(folder)}


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")

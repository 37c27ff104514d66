"""The user's own models: `file.py:factory`, `package.module:factory`, or a module that is already built."""

import hashlib
import importlib.util
import inspect
import operator
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from deploykit.common.core.sampling import Sampling
from deploykit.compiler.sources.source import ModelRequest, SourceModel
from deploykit.compiler.sources.timm_models import classes_of, config_of, settings_of, transform_of
from deploykit.errors import UsageError, did_you_mean
from deploykit.spelling import override


def build(request: ModelRequest) -> SourceModel:
    """Calls the user's class or function with the request's arguments."""
    name = request.name.rpartition(":")[2]
    with importable(request.name):
        factory = find(request.name)
        if isinstance(factory, nn.Module) or not callable(factory):
            raise UsageError(f"{request.name} is not a class or function; name one that makes the model.")
        signature = inspect.signature(factory)
        open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
        # A factory with no such argument has its classes built in; their number is checked against the output.
        keywords = dict(request.arguments)
        if request.num_classes is not None and (open_ended or "num_classes" in signature.parameters):
            keywords["num_classes"] = request.num_classes
        try:
            signature.bind(**keywords)
        except TypeError as error:
            raise UsageError(
                f"{name}{signature}: {error}; give arguments as {override('model_args.NAME=VALUE')}."
            ) from error
        model = factory(**keywords)
    if not isinstance(model, nn.Module):
        raise UsageError(f"{request.name} returned a {type(model).__name__}, not a torch.nn.Module.")
    return described(model, f"the factory {name}" if request.pretrained else None)


def find(address: str) -> Any:
    """Imports and returns the object at `file.py:name` or `package.module:name`."""
    where, _, name = address.rpartition(":")
    if not where:
        raise UsageError(f"{address!r} is not of the form file.py:name or package.module:name.")
    with importable(address):
        module = _import_file(Path(where)) if where.endswith(".py") else _import_module(where)
    try:
        return operator.attrgetter(name)(module)
    except AttributeError:
        raise UsageError(f"{where} has no {name!r}{did_you_mean(name, dir(module))}.") from None


def described(model: nn.Module, weights: str | None) -> SourceModel:
    """Wraps a module with what its `pretrained_cfg`, if it has one, says of its input and its classes."""
    config = config_of(model)
    built = SourceModel(model, weights, settings_of(config), classes_of(config, getattr(model, "num_classes", None)))
    size = list(config.get("input_size") or ())
    if len(size) == 4:  # channels, frames, height, width
        return replace(built, clip_axes="cthw", sampling=Sampling(segments=size[1]))
    return replace(built, transform=transform_of(config))


@contextmanager
def importable(model: str) -> Iterator[None]:
    """Lets the model's code import its neighbours, as it could from its own training script."""
    where = model.rpartition(":")[0]
    folders = [str(Path.cwd())]
    if where.endswith(".py"):
        folders.insert(0, str(Path(where).resolve().parent))
    sys.path[:0] = folders
    try:
        yield
    finally:
        for folder in folders:
            sys.path.remove(folder)


def _import_module(name: str) -> ModuleType:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UsageError(f"There is no module {name!r}; for a file, write path/to/file.py:factory.") from error


def _import_file(path: Path) -> ModuleType:
    """Imports a file inside as many of the folders above it as its imports need."""
    if not path.is_file():
        raise UsageError(f"There is no model file {path}.")
    path = path.resolve()
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    with importable(f"{root / 'package.py'}:"):
        if root != path.parent and _is_importable_from(root, path.relative_to(root).parts[0]):
            with suppress(ImportError):  # it may need more of the folders above it
                return import_module(".".join(path.relative_to(root).with_suffix("").parts))
        return _import_below(root, path)


def _is_importable_from(root: Path, package: str) -> bool:
    """Tells whether this name imports the package in `root`, and not another that is called the same."""
    spec = importlib.util.find_spec(package) if package.isidentifier() else None
    return spec is not None and spec.origin is not None and Path(spec.origin).resolve().is_relative_to(root / package)


def _import_below(root: Path, path: Path) -> ModuleType:
    """Imports a file with `root` as its top package, or with a folder above that if an import reaches so far."""
    # A name of its own, so that two files called model.py do not replace each other.
    package = f"deploykit_model_{hashlib.sha256(bytes(root)).hexdigest()[:12]}"
    sys.modules.setdefault(package, ModuleType(package)).__path__ = [str(root)]
    name = ".".join([package, *path.relative_to(root).parts[:-1], path.stem.replace(".", "_")])
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except ImportError as error:
        names_a_folder = isinstance(error, ModuleNotFoundError) and error.name in root.parts
        if root == root.parent or not (names_a_folder or "beyond top-level package" in str(error)):
            raise
        with importable(f"{root.parent / 'package.py'}:"):
            return _import_below(root.parent, path)
    return module

"""Reads a checkpoint into one flat table of tensors, without running the code that a pickle can carry."""

import json
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
from torch import Tensor, nn

from deploykit.common.bundle.graphs import sha256_of
from deploykit.compiler.checkpoints.fetching import Address, fetch, forget
from deploykit.compiler.checkpoints.file_kinds import GRAPHS, kind_of
from deploykit.compiler.checkpoints.unpickling import RunsCodeError, load_fully, load_inertly
from deploykit.errors import DeploykitError, ModelError, first_line
from deploykit.redaction import without_secrets
from deploykit.spelling import flag

_DEEPEST = 5


@dataclass(frozen=True)
class Checkpoint:
    name: str
    sha256: str
    tensors: dict[str, Tensor]
    """The tensors by dotted path, through the dicts that they were nested in: `state_dict.module.fc.weight`."""
    containers: dict[str, str]
    """For each tensor, the path of the dict that held it: `state_dict.`."""
    extras: dict[str, str]
    """A brief description of each top-level entry that holds no tensors, such as the epoch."""
    dicts: dict[str, Mapping[Any, Any]] = field(default_factory=dict)
    """Each dict of the file by its path, with what it holds beside tensors."""


def load_content(text: str, allow_pickle: bool) -> tuple[object, Path]:
    """Returns whatever was saved at the address `text`, with its shards merged, and the local file."""
    address = Address.parse(text)
    content, path = _fetched(address, allow_pickle)
    if not isinstance(content, _Shards):
        return content, path
    whole: dict[str, object] = {}
    for name in content:
        shard, _ = _fetched(address.beside(name), allow_pickle)
        if not isinstance(shard, Mapping):
            raise ModelError(f"{name}, a shard of {address}, holds no named tensors.")
        whole.update(shard)
    return whole, path


def read_checkpoint(text: str, allow_pickle: bool = False) -> Checkpoint:
    """Reads every named tensor of a PyTorch or safetensors file, or of the shards that an `index.json` lists.

    Raises:
        UsageError: The address is malformed, or nothing is there.
        ModelError: The file cannot be fetched, is damaged, holds no named tensors, or needs `allow_pickle`.
    """
    address = Address.parse(text)
    content, path = load_content(text, allow_pickle)
    dicts = dict(_dicts(content, "", _DEEPEST))
    tensors: dict[str, Tensor] = {}
    containers: dict[str, str] = {}
    for container, held in dicts.items():
        found = {f"{container}{key}": value.detach() for key, value in held.items() if isinstance(value, Tensor)}
        tensors |= found
        containers |= dict.fromkeys(found, container)
    if not tensors:
        remedy = f"; if it is a whole pickled model that you trust, pass {flag('allow_pickle', True)}"
        raise ModelError(f"{address} holds no named tensors{'' if allow_pickle else remedy}.")
    return Checkpoint(str(address), sha256_of(path), tensors, containers, _extras(content, tensors), dicts)


def _extras(content: object, tensors: Mapping[str, Tensor]) -> dict[str, str]:
    entries = content.items() if isinstance(content, Mapping) else ()
    with_tensors = {name.partition(".")[0] for name in tensors}
    return {str(key): _brief(value) for key, value in entries if str(key).partition(".")[0] not in with_tensors}


class _Shards(list[str]):
    """What an `index.json` holds: the files, beside it, over which one state dict is spread."""


def _fetched(address: Address, allow_pickle: bool) -> tuple[object, Path]:
    try:
        path = fetch(address)
        return _load(path, str(address), allow_pickle), path
    except RunsCodeError:
        raise
    except ModelError:
        forget(address)
        raise


def _load(path: Path, name: str, allow_pickle: bool) -> object:
    kind = kind_of(path)
    _refuse_other_files(kind, name, allow_pickle)
    try:
        if kind == "safetensors":
            return safetensors.torch.load(path.read_bytes())
        if kind == "json":
            return _read_index(path, name)
        with warnings.catch_warnings(action="ignore"):
            if allow_pickle:
                return load_fully(path, name)
            return load_inertly(path, name, is_torch=kind in ("zipped", "pickle"))
    except (DeploykitError, MemoryError):
        raise
    except Exception as error:
        raise ModelError(f"{name} is damaged or is not a PyTorch checkpoint ({first_line(error)[:120]}).") from error


def _refuse_other_files(kind: str, name: str, allow_pickle: bool) -> None:
    """Names the files that people mistake for a checkpoint."""
    if kind == "page":
        raise ModelError(f"{name} is a web page or a Git LFS pointer, not a checkpoint; download the file itself.")
    if kind in GRAPHS and not (kind == "torchscript" and allow_pickle):
        remedy = "give what torch.save(model.state_dict()) wrote"
        if kind == "torchscript":
            remedy += f"; to take its weights all the same, pass {flag('allow_pickle', True)}"
        raise ModelError(f"{name} is {GRAPHS[kind]}, not a checkpoint; {remedy}.")


def _read_index(path: Path, name: str) -> _Shards:
    weight_map = json.loads(path.read_bytes()).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ModelError(f"{name} is JSON with no weight_map; give the weights' file, or the index.json of its shards.")
    names = sorted(set(weight_map.values()))
    if outside := [shard for shard in names if Path(shard).name != shard]:
        raise ModelError(f"{name} names the shard {outside[0]}, which does not lie beside it.")
    return _Shards(names)


def _dicts(value: object, path: str, depth: int) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    """Yields this dict and those nested in it, each with its path. Modules and lists count as dicts."""
    if isinstance(value, nn.Module):
        value = value.state_dict()
    elif isinstance(value, list | tuple):
        value = {position: item for position, item in enumerate(value) if isinstance(item, Mapping | nn.Module)}
    if isinstance(value, Mapping) and depth:
        yield path, value
        for key, item in value.items():
            yield from _dicts(item, f"{path}{key}.", depth - 1)


def _brief(value: object) -> str:
    if isinstance(value, str | int | float | np.generic | None):
        return str(without_secrets(str(value)))[:60]
    return f"<{getattr(value, 'pickled_as', type(value).__name__)}>"

"""Reads a checkpoint into one flat table of tensors, without running the code that a pickle can carry."""

import json
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from deploykit.bundle.graphs import sha256_of
from deploykit.checkpoints.fetching import Address, fetch, forget
from deploykit.checkpoints.graph_files import kind_of_graph
from deploykit.checkpoints.unpickling import RunsCodeError, load_inertly
from deploykit.errors import DeploykitError, ModelError, first_line

_DEEPEST = 5


@dataclass(frozen=True)
class Checkpoint:
    name: str
    sha256: str
    tensors: dict[str, Tensor]
    """By dotted path, through the dicts that they were nested in: `state_dict.module.fc.weight`."""
    containers: dict[str, str]
    """For each tensor, the path of the dict that held it: `state_dict.`."""
    extras: dict[str, str]
    """What else stood at the top, in brief."""
    dicts: dict[str, Mapping[Any, Any]] = field(default_factory=dict)
    """Each such dict by its path, with what it holds beside tensors."""


def load_content(text: str, allow_pickle: bool) -> tuple[object, Path]:
    """Whatever was saved at this address, and the local file that holds it."""
    address = Address.parse(text)
    content, path = _fetched(address, allow_pickle)
    if not isinstance(content, _Shards):
        return content, path
    whole: dict[str, object] = {}
    for name in content.names:
        shard, _ = _fetched(address.beside(name), allow_pickle)
        if not isinstance(shard, Mapping):
            raise ModelError(f"{name}, a shard of {address}, holds no named tensors.")
        whole.update(shard)
    return whole, path


def read_checkpoint(text: str, allow_pickle: bool = False) -> Checkpoint:
    address = Address.parse(text)
    content, path = load_content(text, allow_pickle)
    dicts = dict(_dicts(content, "", _DEEPEST))
    found = [
        (container, str(key), value.detach())
        for container, held in dicts.items()
        for key, value in held.items()
        if isinstance(value, Tensor)
    ]
    if not found:
        remedy = "" if allow_pickle else "; if it is a whole pickled model that you trust, pass --allow-pickle"
        raise ModelError(f"{address} holds no named tensors{remedy}.")
    tensors = {container + key: tensor for container, key, tensor in found}
    top = content.items() if isinstance(content, Mapping) else ()
    with_tensors = {name.partition(".")[0] for name in tensors}
    return Checkpoint(
        name=str(address),
        sha256=sha256_of(path),
        tensors=tensors,
        containers={container + key: container for container, key, _ in found},
        extras={str(key): _brief(value) for key, value in top if str(key).partition(".")[0] not in with_tensors},
        dicts=dicts,
    )


@dataclass(frozen=True)
class _Shards:
    """What an `index.json` holds: the files, beside it, over which one state dict is spread."""

    names: list[str]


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
    with path.open("rb") as file:
        header = file.read(64)
    is_safetensors = header[8:9] == b"{" and b"\0" in header[:8]
    if header.lstrip().startswith((b"<", b"version https://git-lfs")) and not is_safetensors:
        raise ModelError(f"{name} is a web page or a Git LFS pointer, not a checkpoint; download the file itself.")
    graph = None if is_safetensors else kind_of_graph(path)
    if graph and not (graph == "a TorchScript program" and allow_pickle):
        remedy = "; to take its weights all the same, pass --allow-pickle" if "TorchScript" in graph else ""
        raise ModelError(
            f"{name} is {graph}, not a checkpoint; give what torch.save(model.state_dict()) wrote{remedy}."
        )
    try:
        if is_safetensors:
            return safetensors.torch.load(path.read_bytes())
        if header.lstrip().startswith(b"{"):
            return _read_index(path, name)
        with warnings.catch_warnings(action="ignore"):
            if allow_pickle:
                with path.open("rb") as file:
                    return torch.load(file, map_location="cpu", weights_only=False)
            return load_inertly(path, name, is_torch=header.startswith((b"PK", b"\x80")))
    except (DeploykitError, MemoryError):
        raise
    except Exception as error:
        raise ModelError(f"{name} is damaged or is not a PyTorch checkpoint ({first_line(error)[:120]}).") from error


def _read_index(path: Path, name: str) -> _Shards:
    weight_map = json.loads(path.read_bytes()).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ModelError(f"{name} is JSON with no weight_map; give the weights' file, or the index.json of its shards.")
    names = sorted(set(weight_map.values()))
    if outside := [shard for shard in names if Path(shard).name != shard]:
        raise ModelError(f"{name} names the shard {outside[0]}, which does not lie beside it.")
    return _Shards(names)


def _dicts(value: object, path: str, depth: int) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    """This dict and those nested in it, each with its path."""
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
        return str(value)[:60]
    return f"<{getattr(value, 'pickled_as', type(value).__name__)}>"

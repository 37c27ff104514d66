"""Runs a job on Ray Data. Only this process writes results, so a batch that Ray runs again is still written once."""

import json
import logging
import math
import os
import tempfile
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from deploykit.common.bundle.manifest import MANIFEST_FILE
from deploykit.common.bundle.reader import Bundle
from deploykit.common.core.limits import Limits
from deploykit.common.host.cpu import cores
from deploykit.common.host.libraries import import_library
from deploykit.errors import DeploykitError, explaining
from deploykit.runtime.inference.cascade import Cascade, class_indices
from deploykit.runtime.inference.workers import Workers

log = logging.getLogger(__name__)

_INSTALL = 'pip install "ray[data]"'
_RETRIES = 5  # a file that kills every worker must not do so for ever
_INPUTS_FOR_A_CORE = 32
# A GPU is idle while a block starts and ends, so its blocks hold many batches.
_INPUTS_FOR_A_GPU = 8192
_MAX_BLOCKS = 20_000


@dataclass(frozen=True)
class RayLayout:
    """How a job is divided among the machines of a cluster."""

    actors: int
    threads: int
    gpus_each: int
    block_size: int


def layout_for(nodes: Sequence[Mapping[str, float]], inputs: int, use_gpus: bool) -> RayLayout:
    """Divides a job among `nodes`, by their resources. Each GPU, or else each core, gets an actor."""
    with_gpus = [node for node in nodes if use_gpus and node.get("GPU", 0) >= 1]
    min_block = math.ceil(inputs / _MAX_BLOCKS)
    if not with_gpus:
        cpus = max(1, sum(int(node.get("CPU", 0)) for node in nodes))
        return RayLayout(actors=cpus, threads=1, gpus_each=0, block_size=max(_INPUTS_FOR_A_CORE, min_block))
    gpus = sum(int(node["GPU"]) for node in with_gpus)
    # All actors ask for the same, so the poorest machine decides. Ray's own tasks need a core too.
    threads = min((int(node.get("CPU", 0)) - 1) // int(node["GPU"]) for node in with_gpus)
    block_size = max(min(_INPUTS_FOR_A_GPU, math.ceil(inputs / gpus)), min_block)
    return RayLayout(actors=gpus, threads=max(1, threads), gpus_each=1, block_size=block_size)


class _Actor:
    """A Ray worker with its own cascade. Each batch is one task from `_tasks`."""

    def __init__(self, shipped: Any, options: Mapping[str, Any], limits: Limits, topk: int, threads: int) -> None:
        import ray

        os.environ["DEPLOYKIT_THREADS"] = str(threads)
        self._topk = topk
        self._workers = Workers(_open_shipped(ray.get(shipped[0]), options, limits))

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, list[str]]:
        (encoded,) = batch["task"]
        task = json.loads(encoded)
        cascade = self._workers.cascade
        paths = [os.path.join(task["folder"], name) for name in task["names"]]  # noqa: PTH118
        outcomes = self._workers.stream(paths, partial(cascade.results, topk=self._topk))
        lines = [outcome.to_dict() | {"input": name} for name, outcome in zip(task["names"], outcomes, strict=True)]
        return {"lines": [json.dumps(lines)], "engine": [str(cascade)], "precision": [cascade.engine.precision]}


def _open_shipped(files: Mapping[str, bytes], options: Mapping[str, Any], limits: Limits) -> Cascade:
    """Opens a bundle from its files' contents. They are on disk only meanwhile, so a killed actor leaves none."""
    with tempfile.TemporaryDirectory(prefix="deploykit-actor-") as folder:
        for name, data in files.items():
            Path(folder, name).write_bytes(data)
        bundle = Bundle.open(folder).with_threshold(options["threshold"]).with_keyframes(options["keyframes"])
        choices = {name: options[name] for name in ("runtime", "frontend", "device", "precision")}
        cascade = Cascade.open(bundle, limits=limits, **choices)
        cascade.warm_up()
    return replace(cascade, only_classes=options["only_classes"])


def predict_on_ray(
    bundle: Bundle,
    names: Sequence[str],
    address: str,
    options: Mapping[str, Any],
    topk: int,
    on_precision: Callable[[str], None],
) -> Generator[dict[str, object], None, None]:
    """Yields the result of each input, in order. The workers must see the inputs at the same paths.

    `on_precision` is told each precision that a worker answers in, before its lines come.
    """
    ray = _connect(address)
    try:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        layout = layout_for(nodes, len(names), use_gpus=options["device"] != "cpu")
        tasks = _tasks(names, layout.block_size)
        options = {**options, "only_classes": class_indices(options["classes"], bundle.manifest)}
        actors = min(layout.actors, len(tasks))
        shipped = ray.put(_bundle_files(bundle))
        log.info("Running on Ray, with %d actors.", actors)

        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order = True
        context.enable_progress_bars = False
        context.print_on_execution_start = False
        results = ray.data.from_items(tasks, override_num_blocks=len(tasks)).map_batches(
            _Actor,
            batch_size=None,
            compute=ray.data.ActorPoolStrategy(size=actors),
            fn_constructor_args=([shipped], options, Limits(), topk, layout.threads),
            num_cpus=layout.threads,
            num_gpus=layout.gpus_each,
            max_restarts=-1,
            max_task_retries=_RETRIES,
        )
        engines = set()
        for row in results.iter_rows():
            if row["engine"] not in engines:
                engines.add(row["engine"])
                on_precision(row["precision"])
                log.info("%s, from %s", row["engine"], bundle.folder)
            yield from json.loads(row["lines"])
    except ray.exceptions.RayError as error:
        cause = [line.strip() for line in str(error).splitlines() if line.strip()][-1]
        raise DeploykitError(
            f"The Ray job failed: {cause.rstrip('.')}. What is done is kept; go on with --resume."
        ) from error
    finally:
        ray.shutdown()


def _tasks(names: Sequence[str], size: int) -> list[dict[str, str]]:
    """Splits the inputs into blocks, with one row of Ray's dataset for each block."""
    tasks = []
    for start in range(0, len(names), size):
        task = {"folder": str(Path.cwd()), "names": names[start : start + size]}
        tasks.append({"task": json.dumps(task)})  # JSON carries any file name; Arrow refuses one that is not UTF-8
    return tasks


def _bundle_files(bundle: Bundle) -> dict[str, bytes]:
    files = [*map(bundle.file, bundle.manifest.files), bundle.folder / MANIFEST_FILE]
    return {file.name: file.read_bytes() for file in files}


def _connect(address: str) -> Any:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    local = {}
    if address == "local":
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # despite its name, this keeps Linux on loopback too
        local = {"include_dashboard": False, "num_cpus": cores(), "_node_ip_address": "127.0.0.1"}
    with explaining(f"Ray cannot be used at {address}"):
        ray = import_library("ray", _INSTALL)
        import_library("ray.data", _INSTALL)
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **local)
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    return ray

"""How a job is divided among the machines of a Ray cluster."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

_INPUTS_FOR_A_CORE = 32
# A GPU is idle while a block starts and ends, so its blocks hold many batches.
_INPUTS_FOR_A_GPU = 8192
_MOST_BLOCKS = 20_000


@dataclass(frozen=True)
class RayLayout:
    actors: int
    threads: int
    gpus_each: int
    block_size: int


def layout_for(nodes: Sequence[Mapping[str, float]], inputs: int, use_gpus: bool) -> RayLayout:
    """`nodes` holds each machine's resources. A GPU gets an actor with its share of the cores; else each core does."""
    with_gpus = [node for node in nodes if use_gpus and node.get("GPU", 0) >= 1]
    least_block = math.ceil(inputs / _MOST_BLOCKS)
    if not with_gpus:
        cores = max(1, sum(int(node.get("CPU", 0)) for node in nodes))
        return RayLayout(actors=cores, threads=1, gpus_each=0, block_size=max(_INPUTS_FOR_A_CORE, least_block))
    gpus = sum(int(node["GPU"]) for node in with_gpus)
    # All actors ask for the same, so the poorest machine decides. Ray's own tasks need a core too.
    threads = min((int(node.get("CPU", 0)) - 1) // int(node["GPU"]) for node in with_gpus)
    block_size = max(min(_INPUTS_FOR_A_GPU, math.ceil(inputs / gpus)), least_block)
    return RayLayout(actors=gpus, threads=max(1, threads), gpus_each=1, block_size=block_size)

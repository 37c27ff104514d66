"""Packs ResNet-50, and swaps it 20 times with ResNet-18 and a damaged copy while 32 clients send photos.

python benchmarks/rollout.py
"""

import asyncio
import shutil
import sys
from collections import Counter
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp
import psutil
from common import MODELS, bundle, hardware, listed
from serving import CLIENTS, running

import deploykit

SWAPS, PHOTOS = 20, 40


def answers_of(path: Path, bodies: list[bytes]) -> list[list[dict]]:
    with deploykit.Predictor(path, device="cpu") as predictor:
        return [result.to_dict()["predictions"] for result in predictor.predict_many(bodies)]


def point(link: Path, target: Path) -> None:
    link.with_name("next").symlink_to(target)
    link.with_name("next").replace(link)


async def swap_under_load(
    url: str, server: psutil.Process, link: Path, targets: list[Path], bodies: list[bytes], expected: dict
) -> None:
    outcomes, loads, memory, work = Counter(), Counter(), [], cycle(enumerate(bodies))
    load_url = url.replace("/predict", "/v2/repository/models/model/load")

    async def client(session: aiohttp.ClientSession) -> None:
        while len(memory) <= SWAPS:
            number, body = next(work)
            async with session.post(url, data=body) as response:
                answer = (await response.json()).get("predictions")
            version = response.headers.get("X-Model-Version")
            is_right = response.status == 200 and answer == expected[version][number]
            outcomes[version if is_right else "WRONG"] += 1

    async def note_memory() -> None:
        await asyncio.sleep(4)  # the old version's requests end, and it is closed
        memory.append(round(server.memory_info().rss / 1e6))

    async with aiohttp.ClientSession() as session, asyncio.TaskGroup() as tasks:
        for _ in range(CLIENTS):
            tasks.create_task(client(session))
        await note_memory()
        for _, target in zip(range(SWAPS), cycle(targets), strict=False):
            point(link, target)
            async with session.post(load_url) as response:
                loads[response.status] += 1
            await note_memory()
    print(f"loads by status: {dict(loads)}; answers by version: {dict(outcomes)}")
    print(f"megabytes each time that ResNet-50 serves again: {memory[:: len(targets)]}")
    sys.exit("WRONG" in outcomes)


if __name__ == "__main__":
    print(hardware())
    bodies = [file.read_bytes() for file in listed("check.txt")[0][:PHOTOS]]
    with TemporaryDirectory() as name:
        folder, expected = Path(name), {}
        for model in MODELS:
            packed = deploykit.pack(bundle(model, "ptq"), folder / model)
            expected[packed.version] = answers_of(packed.path, bodies)
            same = expected[packed.version] == answers_of(bundle(model, "ptq"), bodies)
            print(f"{model}: {packed.size_bytes / 1e6:.1f} MB packed; same answers: {same}", flush=True)
        small, large = (folder / model for model in MODELS)
        damaged = shutil.copytree(large, folder / "damaged")
        with (damaged / "cpu.onnx").open("r+b") as graph:
            graph.seek(10**6)
            graph.write(b"damage")
        link = folder / "current"
        point(link, large)
        with running("-m", "deploykit", "serve", "-b", link, "--device", "cpu", "--port") as (url, server):
            asyncio.run(swap_under_load(url, server, link, [small, damaged, large, damaged], bodies, expected))

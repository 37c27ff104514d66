"""`deploykit serve` with ResNet-50 on loopback: its rate with 32 clients, then 10,000 requests at twice that rate.

python benchmarks/serving.py [rate | audit]

With `rate`, it stops after the first part. With `audit`, it compares the rate with and without `--audit 0.01` instead.

The load generator shares the cores. Its own CPU time is left out: a rate is divided by 1 - that time / (cores x wall).
"""

import asyncio
import socket
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import aiohttp
import psutil
from common import MODELS, bundle, hardware, listed

from deploykit import Predictor
from deploykit.common.host.cpu import cores

CLIENTS, TURNS, FLOOD = 32, 3, 10_000


@contextmanager
def running(*arguments: object) -> Iterator[tuple[str, psutil.Process]]:
    """The port is the last argument. The request log is written, and thrown away."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    with subprocess.Popen([sys.executable, *map(str, (*arguments, port))], stdout=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/predict", psutil.Process(process.pid)
        finally:
            process.terminate()


async def served_rate(url: str, bodies: list[bytes]) -> tuple[float, float]:
    """Requests a second, and the share of the cores that the clients took."""
    waiting = iter(bodies)

    async def client(session: aiohttp.ClientSession) -> None:
        for body in waiting:
            async with session.post(url, data=body, raise_for_status=True) as response:
                await response.read()

    async with aiohttp.ClientSession() as session:
        start, used = time.perf_counter(), time.process_time()
        await asyncio.gather(*(client(session) for _ in range(CLIENTS)))
        seconds = time.perf_counter() - start
    share = (time.process_time() - used) / (cores() * seconds)
    return len(bodies) / seconds / (1 - share), share


async def flood(url: str, server: psutil.Process, bodies: list[bytes], expected: list[list[dict]], rate: float) -> None:
    """Requests leave on the clock, whatever has been answered. Every tenth is cut short, empty or not a photo."""
    outcomes, memory = Counter(), []

    async def send(session: aiohttp.ClientSession, number: int) -> None:
        own, is_bad = number % len(bodies), number % 10 == 9
        body = (bodies[own][:400], b"", b"just words")[number % 3] if is_bad else bodies[own]
        async with session.post(url, data=body) as response:
            answer = await response.json()
        if response.status == 503:
            fits = "Retry-After" in response.headers
        else:
            fits = (
                response.status == 422 and "error" in answer if is_bad else answer.get("predictions") == expected[own]
            )
        outcomes[response.status if fits else "WRONG"] += 1

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session, asyncio.TaskGroup() as tasks:
        start = time.perf_counter()
        for number in range(FLOOD):
            await asyncio.sleep(start + number / rate - time.perf_counter())
            tasks.create_task(send(session, number))
            if number % (FLOOD // 10) == FLOOD // 10 - 1:
                memory.append(round(server.memory_info().rss / 1e6))
    print(f"{FLOOD} requests at {rate:.0f} a second: {dict(outcomes)}; megabytes after each tenth: {memory}")
    sys.exit("WRONG" in outcomes)


def audit_cost(path: Path, bodies: list[bytes]) -> None:
    """Two servers take turns. Each finishes its audits before the other's turn begins."""
    serve = ("-m", "deploykit", "serve", "-b", path, "--device", "cpu")
    with running(*serve, "--port") as plain, running(*serve, "--audit", 0.01, "--port") as audited:
        rates, seconds = {plain: [], audited: []}, {plain: [], audited: []}
        for turn in range(2 * TURNS):
            for server in (plain, audited)[:: -1 if turn % 2 else 1]:
                url, process = server
                used = sum(process.cpu_times()[:2])
                rates[server].append(asyncio.run(served_rate(url, bodies))[0])
                while process.cpu_percent(0.3) > 10:
                    pass
                seconds[server].append(sum(process.cpu_times()[:2]) - used)
    rate, time_used = (statistics.median(own[audited]) / statistics.median(own[plain]) for own in (rates, seconds))
    print(f"with --audit 0.01: {rate:.1%} of the rate, for {time_used:.1%} of the CPU time, the audits' included")


if __name__ == "__main__":
    print(hardware())
    path, files = bundle(MODELS[1], "ptq"), listed("list.txt")[0][:999]
    if sys.argv[1:] == ["audit"]:
        audit_cost(path, [file.read_bytes() for file in files])
        sys.exit()
    bodies, predictor, rates, expected = [file.read_bytes() for file in files], Predictor(path, device="cpu"), [], []
    with running("-m", "deploykit", "serve", "-b", path, "--device", "cpu", "--port") as (ours, server):
        with running(Path(__file__).with_name("plain_server.py"), MODELS[1]) as (theirs, _):
            for turn in range(TURNS):
                part, start = slice(333 * turn, 333 * (turn + 1)), time.perf_counter()
                expected += [result.to_dict()["predictions"] for result in predictor.predict_many(files[part])]
                direct = 333 / (time.perf_counter() - start)
                rates.append(
                    (
                        direct,
                        *asyncio.run(served_rate(ours, bodies[part])),
                        asyncio.run(served_rate(theirs, bodies[part][:96]))[0],
                    )
                )
        direct, served, share, plain = map(statistics.median, zip(*rates, strict=True))
        print(f"a second: predict {direct:.1f}, serve {served:.1f}, plain {plain:.1f}; clients took {share:.1%}")
        print(
            f"serve has {served / direct:.0%} of predict's rate, and {served / plain:.1f} times the plain server's",
            flush=True,
        )
        if sys.argv[1:] != ["rate"]:
            asyncio.run(flood(ours, server, bodies, expected, 2 * served))

"""`deploykit bench`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

from deploykit.cli import options
from deploykit.cli.options import bundle_path, keywords_of
from deploykit.cli.output import print_text
from deploykit.common.host.tables import table_lines

if TYPE_CHECKING:
    from deploykit.runtime.bench.bench import Benchmark


def bench(
    context: Context,
    data: Annotated[Path | None, Argument(help="Your own photos or videos. Default: synthetic photos.")] = None,
    bundle: options.Bundle = None,
    tune: Annotated[
        bool, Option("--tune", help="First find and store the best settings, which `auto` then uses.")
    ] = False,
    runtime: Annotated[str, Option(help="Only this runtime. Default: each that is usable.")] = "auto",
    frontend: options.FrontEnd = "auto",
    device: options.Device = "auto",
    batch_size: Annotated[
        list[int] | None, Option(min=1, help="May be repeated. Default: 1 and 8, and the largest on a GPU.")
    ] = None,
    seconds: Annotated[float, Option(min=0.01, max=3600, help="How long each measurement lasts.")] = 1,
    as_json: options.Json = False,
) -> None:
    """Measure speed, latency, cold start and memory here.

    Example: deploykit bench photos/ --tune
    """
    from deploykit.api.benchmark import bench as measure

    result = measure(bundle_path(bundle), data, **keywords_of(context))
    if as_json:
        print(json.dumps(result.to_dict()))
    else:
        print_text(*_lines(result))


def _lines(result: "Benchmark") -> Iterator[str]:
    rows = [["network alone", "precision", "batch", "inputs/s", "p50 ms", "p99 ms", "calls"]]
    for row in result.network:
        speeds = [f"{row.per_second:.1f}", f"{row.p50_ms:.2f}", f"{row.p99_ms:.2f}"]
        rows.append([row.runtime, row.precision, str(row.batch_size), *speeds, str(row.calls)])
    yield f"{result.hardware}; {result.cores} cores"
    yield ""
    yield from table_lines(rows, right_aligned=range(2, 7))
    yield from (f"not usable: {reason}" for reason in result.unusable.values())
    yield ""
    whole = result.whole
    where = f"{whole.runtime}, {whole.frontend} front end"
    yield f"file to answer: {whole.per_second:.1f} inputs/s on {where} ({whole.inputs})"
    steps = {"decode": whole.decode_ms, "resize": whole.resize_ms, "network": whole.network_ms}
    yield "one input: " + ", ".join(f"{step} {ms:.2f} ms" for step, ms in steps.items())
    memory = f", {whole.peak_memory_mb:.0f} MB at the peak" if whole.peak_memory_mb else ""
    yield f"cold start: {whole.cold_start_seconds:.2f} s to the first answer{memory}"
    for name, tuning in (result.tuned or {}).items():
        yield f"tuned: {name}, threads {tuning.threads}, streams {tuning.streams}, batch size {tuning.batch_size}"

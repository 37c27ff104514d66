"""`deploykit doctor`."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING

from deploykit.cli import options
from deploykit.cli.output import print_table

if TYPE_CHECKING:
    from deploykit.runtime.bench.doctor import Part


def doctor(as_json: options.Json = False) -> None:
    """Show which runtimes work here, and how to get the others.

    Example: deploykit doctor
    """
    from deploykit.runtime.bench.doctor import diagnose

    found = diagnose()
    if as_json:
        print(json.dumps(asdict(found)))
        return
    print(found.system)
    print(f"CPU: {found.cpu}; {' '.join(found.cpu_features) or 'instruction sets unknown'}")
    print(f"Driver: {found.driver}")
    print(f"GPUs: {'; '.join(found.gpus) or 'none'}\n")
    print_table([(part.kind, part.name, part.device, _verdict(part)) for part in found.parts])
    print()
    for clash in found.clashes:
        print(f"Clash: {clash}.")
    if not found.clashes:
        print("No packages clash.")


def _verdict(part: "Part") -> str:
    if part.usable:
        return "usable"
    if "pip " in part.reason:  # it already says what to install
        return f"not usable: {part.reason}"
    return f"not usable: {part.reason}; its packages come from `{part.install}`"

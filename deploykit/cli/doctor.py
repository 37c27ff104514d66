"""`deploykit doctor`."""

import json
from dataclasses import asdict

from deploykit.cli.options import JsonOption


def doctor(as_json: JsonOption = False) -> None:
    """Show which runtimes work here, and how to get the others.

    Example: deploykit doctor
    """
    from deploykit.profiling.doctor import diagnose

    found = diagnose()
    if as_json:
        print(json.dumps(asdict(found)))
        return
    print(found.system)
    print(f"CPU: {found.cpu}; {' '.join(found.cpu_features) or 'instruction sets unknown'}")
    print(f"Driver: {found.driver}")
    print(f"GPUs: {'; '.join(found.gpus) or 'none'}\n")
    for part in found.parts:
        remedy = "" if "pip " in part.reason else f"; its packages come from `{part.install}`"
        verdict = "usable" if part.usable else f"not usable: {part.reason}{remedy}"
        print(f"{part.kind:<11}{part.name:<16}{part.device:<8}{verdict}")
    print()
    for clash in found.clashes:
        print(f"Clash: {clash}.")
    if not found.clashes:
        print("No packages clash.")

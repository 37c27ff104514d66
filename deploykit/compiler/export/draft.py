"""A bundle on its way through an export. Each step takes a draft and returns one that knows more."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from deploykit.common.bundle.manifest import Manifest
from deploykit.common.bundle.measurements import Check
from deploykit.common.bundle.probes import Probes
from deploykit.common.bundle.reader import Bundle, record_of
from deploykit.common.host.machine import Device
from deploykit.compiler.export.inputs import ExportInputs
from deploykit.compiler.meaning.prepared import PreparedModel
from deploykit.compiler.planning.plan import Plan
from deploykit.runtime.checks.gate import Measured


@dataclass(frozen=True)
class Draft:
    plan: Plan
    model: PreparedModel
    inputs: ExportInputs
    folder: Path
    manifest: Manifest
    """It is written to `folder` only when the draft is sealed."""
    probes: tuple[Probes, ...]
    """The synthetic probes, which the bundle stores, followed by those made of real files if there are any."""
    measured: Measured | None = None
    """The answers behind the manifest's `accuracy`."""

    @property
    def bundle(self) -> Bundle:
        return Bundle(self.folder, self.manifest)

    @property
    def device(self) -> Device:
        return Device.parse(self.plan.recipe.device)

    @property
    def failed_stage(self) -> Check | None:
        """The earliest stage that failed its check. Nothing is measured after one has."""
        return next((check for check in self.manifest.checks if check.verdict == "fail"), None)

    @property
    def has_failed(self) -> bool:
        """Whether a stage or the accuracy gate has."""
        accuracy = self.manifest.accuracy
        return self.failed_stage is not None or (accuracy is not None and accuracy.verdict == "fail")

    def with_manifest(self, **fields: object) -> Self:
        return replace(self, manifest=self.manifest.model_copy(update=fields))

    def with_measured(self, measured: Measured) -> Self:
        """Records what the gate found, on the inputs that it had time for."""
        draft = replace(self, measured=measured, inputs=replace(self.inputs, verdict=measured.data))
        return draft.with_manifest(accuracy=measured.accuracy)

    def with_files(self, *names: str) -> Self:
        """Records the sizes and hashes of files that were just written into the folder."""
        records = self.manifest.files | {name: record_of(self.folder / name) for name in names}
        return self.with_manifest(files=dict(sorted(records.items())))

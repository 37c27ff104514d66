"""How a bundle describes a graph, and all that a runtime is given of one."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from deploykit.common.core.inputs import InputSpec
from deploykit.common.core.outputs import OutputSpec
from deploykit.common.core.precision import Precision, Target
from deploykit.common.core.preprocessing import Preprocessing
from deploykit.common.core.schema import Spec
from deploykit.errors import BundleError

FileName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]
GraphFormat = Literal["onnx", "torchscript", "program"]
"""`program` is a PyTorch exported program."""

FULL = "full"
"""The variant that is the user's own network, at its own input size."""


class GraphKind(NamedTuple):
    """What decides whether a runtime can take a graph."""

    format: GraphFormat
    precision: Precision
    grid: Target | None = None
    """For int8, whose integer grid it uses. The CPU's and the GPU's are described in `compiler/quant/grids.py`."""
    in_bfloat16: bool = False
    """Whether the runtime computes the file's float32 in bfloat16."""

    @property
    def label(self) -> str:
        """Its entry in the manifest's `precisions`."""
        return "int8+bfloat16" if self.grid and self.in_bfloat16 else self.precision

    @property
    def of_file(self) -> "GraphKind":
        """The kind of the file that it is run from."""
        precision = "float32" if self.precision == "bfloat16" else self.precision
        return GraphKind(self.format, precision, self.grid)


ONNX_FLOAT32 = GraphKind("onnx", "float32")
ONNX_FLOAT16 = GraphKind("onnx", "float16")
ONNX_INT8_FOR_CPU = GraphKind("onnx", "int8", "cpu")
ONNX_INT8_WITH_BFLOAT16 = GraphKind("onnx", "int8", "cpu", in_bfloat16=True)
ONNX_BFLOAT16 = GraphKind("onnx", "bfloat16", in_bfloat16=True)
ONNX_INT8_FOR_GPU = GraphKind("onnx", "int8", "gpu")
TORCHSCRIPT_FLOAT32 = GraphKind("torchscript", "float32")
TORCHSCRIPT_FLOAT16 = GraphKind("torchscript", "float16")
"""The float32 file once more. The runtime casts it as it loads, which export allows if every activation fits."""
TORCHSCRIPT_INT8_FOR_CPU = GraphKind("torchscript", "int8", "cpu")
TORCHSCRIPT_INT8_FOR_GPU = GraphKind("torchscript", "int8", "gpu")
"""These two compute in float what the integers would give, with PyTorch's fake-quantize operators."""
PROGRAM_FLOAT32 = GraphKind("program", "float32")
PROGRAM_FLOAT16 = GraphKind("program", "float16")
PROGRAM_INT8 = GraphKind("program", "int8", "gpu")

MADE_FOR_A_GPU = (ONNX_INT8_FOR_GPU, ONNX_FLOAT16)
ONNX_FASTEST_FIRST: dict[Target, tuple[GraphKind, ...]] = {
    "cpu": (ONNX_INT8_FOR_CPU, ONNX_FLOAT32),
    "gpu": (*MADE_FOR_A_GPU, ONNX_FLOAT32),
}
"""The ONNX graphs that each target runs."""
CPU_KINDS = (ONNX_INT8_FOR_CPU, ONNX_INT8_WITH_BFLOAT16, ONNX_BFLOAT16, ONNX_FLOAT32)
"""All the ways in which OpenVINO runs them."""


class Graph(Spec):
    """An entry of the manifest's `graphs`. Its key there is only a name: these fields say what it is."""

    file: FileName
    precision: Precision
    format: GraphFormat
    grid: Target | None = None
    variant: str = FULL
    condensed: tuple[OutputSpec, ...] = ()
    """Small outputs that follow the manifest's, and can leave a GPU in their place. See `tasks/condensed.py`."""

    @classmethod
    def of(cls, file: str, kind: GraphKind, condensed: tuple[OutputSpec, ...] = ()) -> "Graph":
        return cls(file=file, format=kind.format, precision=kind.precision, grid=kind.grid, condensed=condensed)

    @property
    def kind(self) -> GraphKind:
        return GraphKind(self.format, self.precision, self.grid)


@dataclass(frozen=True)
class StoredFile:
    """A file of a bundle, with the hash that it was written with."""

    unchecked_path: Path
    sha256: str

    def checked_path(self) -> Path:
        """Reads the whole file, and raises BundleError if it has changed."""
        path = self.unchecked_path
        if sha256_of(path) != self.sha256:
            raise damaged(path.parent, f"{path.name} does not match its hash")
        return path


@dataclass(frozen=True)
class GraphFile:
    """A graph with what it takes and returns. A runtime needs nothing else of the bundle."""

    name: str
    kind: GraphKind
    variant: str
    file: StoredFile
    input: InputSpec
    preprocessing: Preprocessing
    outputs: tuple[OutputSpec, ...]
    condensed: tuple[OutputSpec, ...] = ()

    @property
    def precision(self) -> Precision:
        return self.kind.precision

    @property
    def all_outputs(self) -> tuple[OutputSpec, ...]:
        return self.outputs + self.condensed

    @property
    def output_names(self) -> list[str]:
        return [output.name for output in self.outputs]


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def damaged(folder: Path, cause: str) -> BundleError:
    return BundleError(f"The bundle {folder} is damaged: {cause}; copy or export it again.")

"""The number formats that a graph can compute in."""

from typing import Literal

Precision = Literal["float32", "float16", "bfloat16", "int8"]
Quant = Literal["none", "fp16", "ptq", "pact"]
Target = Literal["cpu", "gpu"]
TARGETS: tuple[Target, ...] = ("cpu", "gpu")

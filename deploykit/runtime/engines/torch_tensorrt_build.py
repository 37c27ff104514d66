"""Builds one engine from a whole exported program, and teaches Torch-TensorRT our quantizer for that.

Its own cache is not used: its key ignores the shapes of weights and the arguments of operators.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import torch
import torch_tensorrt
from torch import fx
from torch.utils._pytree import tree_unflatten
from torch_tensorrt.dynamo.conversion import TRTInterpreter, dynamo_tensorrt_converter, impl
from torch_tensorrt.dynamo.lowering.constant_fold_exclusions import register_constant_fold_exclusion_rule

from deploykit.common.bundle.graphs import GraphFile
from deploykit.common.core.inputs import INPUT_NAME
from deploykit.common.host.libraries import import_library
from deploykit.common.host.machine import Device
from deploykit.common.host.scratch import write_atomically
from deploykit.errors import UnavailableError, first_line
from deploykit.runtime.engines.engine_cache import SerializedEngine
from deploykit.runtime.engines.tensorrt_build import layers_by_precision, profiles
from deploykit.runtime.engines.torch_modules import load_program
from deploykit.runtime.engines.torch_quantizer import QUANTIZE_DEQUANTIZE
from deploykit.spelling import flag


def _convert(context: Any, target: Any, arguments: Any, options: Any, name: str) -> Any:
    x, scale = arguments
    return impl.quantize.quantize(context, target, None, name, x, 127 * scale, num_bits=8, exponent_bits=0)


dynamo_tensorrt_converter(QUANTIZE_DEQUANTIZE, supports_dynamic_shapes=True)(_convert)
# Or a weight's quantizer is folded into a float constant, and its layer runs in float without a word.
register_constant_fold_exclusion_rule("deploykit")(lambda node: [node] if node.target is QUANTIZE_DEQUANTIZE else [])


def _pool_by_means(module: fx.GraphModule) -> None:
    """A global pool of a channels-last tensor would decompose into `as_strided`, which takes no dynamic batch."""
    aten = torch.ops.aten
    for node in module.graph.nodes:
        is_pool = node.target in (aten.adaptive_avg_pool2d.default, aten.adaptive_avg_pool3d.default)
        if is_pool and set(node.args[1]) == {1}:
            node.target, node.args = aten.mean.dim, (node.args[0], list(range(-len(node.args[1]), 0)), True)
    module.recompile()


@contextmanager
def _working_copy(timings: Path) -> Iterator[Path]:
    """Torch-TensorRT writes its timing cache in place, and loses the finished engine if it cannot."""
    with TemporaryDirectory() as folder:
        copy = Path(folder, timings.name)
        with suppress(OSError):
            shutil.copyfile(timings, copy)
        yield copy
        with suppress(OSError):
            write_atomically(timings, copy.read_bytes())


def build_engine(graph: GraphFile, device: Device, timings: Path) -> SerializedEngine:
    program = load_program(graph, "cpu")  # the builder takes the weights from host memory
    _pool_by_means(program.graph_module)
    ranges = [dict(zip(("min_shape", "opt_shape", "max_shape"), each, strict=True)) for each in profiles(graph.input)]
    names = [output.name for output in graph.all_outputs]
    watching = mock.patch.object(TRTInterpreter, "run", autospec=True, side_effect=TRTInterpreter.run)
    try:
        # Watched, since nothing else leads to the network that it builds.
        with torch.cuda.device(device.index), _working_copy(timings) as own_timings, watching as run:
            plan = torch_tensorrt.dynamo.convert_exported_program_to_serialized_trt_engine(
                program,
                arg_inputs=[torch_tensorrt.Input(profiles=ranges, dtype=getattr(torch, graph.input.dtype))],
                arg_input_binding_names=(INPUT_NAME,),
                output_binding_names=tree_unflatten(names, program.call_spec.out_spec),
                assume_dynamic_shape_support=True,  # in 2.14 the converter of `gather` has it, and does not say so
                device=str(device),
                timing_cache_path=str(own_timings),
            )
    except RuntimeError as error:  # its own message is the whole graph
        cause = first_line(error.__cause__ or error).rstrip("!")
        raise UnavailableError(
            f"it cannot convert {graph.name} ({cause}); use {flag('runtime', 'tensorrt')}"
        ) from error
    trt = import_library("tensorrt", "pip install torch-tensorrt")
    return SerializedEngine(plan, layers_by_precision(trt, run.call_args.args[0].ctx.net))

"""Stand-ins for the device alone, so that the real TensorRT runtimes build and answer on a CPU.

Host memory stands for the GPU's, and the engine's own graph, run on a CPU, for the loaded engine. As on a GPU, work
is only queued until somebody waits for its stream. As a program, it answers through the real Torch-TensorRT:

python -m tests.runtime.engines.stand_in_gpu BUNDLE PRECISION [--fold-quantizers]
"""

import ctypes
import json
import sys
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import tensorrt_rtx as trt
import torch
from cuda.bindings import runtime as cudart

from deploykit.common.bundle.probes import Probes
from deploykit.common.bundle.reader import Bundle
from deploykit.common.core.outputs import relative_error
from deploykit.common.host import machine
from deploykit.runtime.engines import tensorrt_build
from deploykit.runtime.engines.onnxruntime import OnnxRuntime
from deploykit.runtime.engines.registry import RUNTIMES, graph_for, open_runtime
from deploykit.runtime.engines.torch import TorchRuntime

GPU = machine.Device("cuda")
ALIGNMENT = 256


class Cuda:
    """Each method stands for the function of that name. The real one is called first, to check the arguments' types."""

    def __init__(self):
        self.calls, self.owned, self.captured, self.can_capture = Counter(), {}, {}, True

    def call(self, name, real, *arguments):
        real(*arguments)
        self.calls[name] += 1
        result = getattr(self, name)(*arguments)
        return result if isinstance(result, tuple) else (cudart.cudaError_t.cudaSuccess, result)

    def queue(self, stream, work):
        self.captured.get(stream, self.owned[stream]).append(work)

    def own(self, thing):
        self.owned[id(thing)] = thing
        return id(thing)

    def cudaMalloc(self, size):
        block = np.empty(size + ALIGNMENT, np.uint8)
        address = block.ctypes.data + -block.ctypes.data % ALIGNMENT
        self.owned[address] = block
        return address

    def cudaFree(self, handle):
        del self.owned[handle]

    cudaMallocHost = cudaMalloc
    cudaFreeHost = cudaStreamDestroy = cudaGraphDestroy = cudaGraphExecDestroy = cudaFree

    def cudaSetDevice(self, index):
        assert index == 0

    def cudaStreamCreateWithFlags(self, flags):
        return self.own([])

    def cudaMemcpyAsync(self, target, source, size, kind, stream):
        self.queue(stream, partial(ctypes.memmove, target, source, size))

    def cudaStreamSynchronize(self, stream):
        assert stream not in self.captured
        while self.owned[stream]:
            self.owned[stream].pop(0)()

    def cudaStreamBeginCapture(self, stream, mode):
        self.captured[stream] = []

    def cudaStreamEndCapture(self, stream):
        work = self.captured.pop(stream)
        return self.own(work) if self.can_capture else (cudart.cudaError_t.cudaErrorStreamCaptureInvalidated, None)

    def cudaGraphInstantiate(self, graph, flags):
        return self.own(list(self.owned[graph]))

    def cudaGraphLaunch(self, graph, stream):
        self.owned[stream] += self.owned[graph]


class Engine:
    device_memory_size_v2 = 1000

    def __init__(self, plan, graph, cuda):
        self.plan, self.graph, self.cuda = plan, graph, cuda
        self.profiles = tensorrt_build.profiles(graph.input)
        self.num_optimization_profiles = len(self.profiles)
        self.on_a_cpu = None

    def outputs_for(self, pixels):
        if not self.on_a_cpu:
            self.on_a_cpu = (OnnxRuntime if self.graph.kind.format == "onnx" else TorchRuntime)(self.graph, machine.CPU)
        condensed = self.on_a_cpu.run(pixels, condensed=True) if self.graph.condensed else {}
        return self.on_a_cpu.run(pixels) | condensed

    def serialize(self):
        return self.plan

    def get_aliased_input_tensor(self, name):
        return None

    def get_tensor_dtype(self, name):
        return trt.DataType.UINT8 if name == "pixels" else trt.DataType.FLOAT

    def get_tensor_profile_shape(self, name, profile):
        return self.profiles[profile]

    def create_runtime_config(self):
        self.cuda.kernel_cache = mock.Mock(trt.IRuntimeCache, serialize=lambda: b"kernels")
        return mock.Mock(spec_set=trt.IRuntimeConfig, create_runtime_cache=lambda: self.cuda.kernel_cache)

    def create_execution_context(self, config):
        return Context(self)


class Context:
    def __init__(self, engine):
        self.engine, self.addresses, self.shape = engine, {}, None

    def set_optimization_profile_async(self, profile, stream):
        self.profile = profile
        return True

    def set_device_memory(self, address, size):
        self.scratch = address

    def set_input_shape(self, name, shape):
        assert self.shape is None  # a recording depends on it
        self.shape = shape
        self.engine.cuda.calls[f"{shape[0]} in profile {self.profile}"] += 1
        return shape[0] <= self.engine.profiles[self.profile][2][0]

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return address % ALIGNMENT == 0

    def execute_async_v3(self, stream):
        assert self.scratch in self.engine.cuda.owned
        self.engine.cuda.calls["execute_async_v3"] += 1
        self.engine.cuda.queue(stream, self.run)
        return True

    def run(self):
        data = ctypes.string_at(self.addresses["pixels"], int(np.prod(self.shape)))
        for name, values in self.engine.outputs_for(np.frombuffer(data, np.uint8).reshape(self.shape)).items():
            ctypes.memmove(self.addresses[name], values.tobytes(), values.nbytes)


@contextmanager
def stand_in_gpu(graph):
    """Inside the block, every engine that is loaded computes this graph."""
    assert all(hasattr(trt.IExecutionContext, name) for name in vars(Context) if name.startswith(("set", "execute")))
    assert all(hasattr(trt.ICudaEngine, name) for name in vars(Engine) if name.startswith(("get", "create", "device")))
    cuda, found = Cuda(), machine.Cuda((machine.Gpu("A GPU", (8, 9), 2**33),), "13.0")
    loader = SimpleNamespace(deserialize_cuda_engine=lambda plan: Engine(bytes(plan), graph, cuda))
    calls = {name: partial(cuda.call, name, getattr(cudart, name)) for name in vars(Cuda) if name.startswith("cuda")}
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(cudart, **calls))
        stack.enter_context(mock.patch.object(machine, "cuda", return_value=found))
        stack.enter_context(mock.patch.object(trt, "Runtime", return_value=loader))
        stack.callback(tensorrt_build.loader_for.cache_clear)
        tensorrt_build.loader_for.cache_clear()
        yield cuda


def main(folder, precision, *faults):
    """Prints the engine's layers, and the error of its program against the simulation or the float model."""
    torch.cuda.get_device_capability = lambda *_: (8, 9)
    torch.cuda.current_device = lambda: 0
    torch.cuda.mem_get_info = lambda: (1, 1)
    torch.cuda.device = nullcontext
    TorchRuntime.require = lambda device: None  # it asks torch for a driver
    runtime, bundle = RUNTIMES["torch-tensorrt"], Bundle.open(folder)
    graph, probes = graph_for(runtime, bundle, GPU, precision), Probes.of(bundle)
    with stand_in_gpu(graph):
        if faults:
            from torch_tensorrt.dynamo.lowering import constant_fold_exclusions

            from deploykit.runtime.engines import torch_tensorrt_build  # noqa: F401  (it registers the rule)

            constant_fold_exclusions.unregister_constant_fold_exclusion_rule("deploykit")
        engine = open_runtime(bundle, runtime.name, "cuda", precision)
        error = relative_error(engine.run(probes.pixels), probes.expected_of(graph.kind))
        print(json.dumps({"layers": runtime.compile(graph, GPU).layers, "error": error}))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Predicts through the real `tensorrt-rtx` runtime and Polygraphy's real runner, with stand-ins for the device alone.

It is a program, because Polygraphy binds to one TensorRT for the life of a process. Host memory stands for the GPU's,
and ONNX Runtime for the loaded engine. Prints the logits for the bundle's probes.
"""

import ctypes
import json
import sys
from types import SimpleNamespace

import numpy as np
import onnxruntime
import tensorrt_rtx as trt

from deploykit import Predictor
from deploykit.common.host import machine


class CudaRuntime:
    _name = "a stand-in"

    def __init__(self):
        self.blocks = []

    def cudaMalloc(self, pointer, size):
        self.blocks.append(ctypes.create_string_buffer(size.value))
        pointer._obj.value = ctypes.addressof(self.blocks[-1])
        return 0

    def cudaMemcpy(self, target, source, size, *_):
        ctypes.memmove(target, source, size.value)
        return 0

    cudaMemcpyAsync = cudaMemcpy

    def __getattr__(self, name):
        return lambda *_: 0


class Engine:
    """It is its own execution context."""

    num_io_tensors = 2
    active_optimization_profile = 0

    def __init__(self):
        self.session = onnxruntime.InferenceSession(f"{sys.argv[1]}/float.onnx", providers=["CPUExecutionProvider"])
        self.shapes, self.addresses = {}, {}

    def create_execution_context(self):
        return self

    def get_tensor_name(self, index):
        return ("pixels", "logits")[index]

    def get_tensor_mode(self, name):
        return trt.TensorIOMode.INPUT if name == "pixels" else trt.TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name):
        return trt.DataType.UINT8 if name == "pixels" else trt.DataType.FLOAT

    def get_tensor_format(self, *_):
        return trt.TensorFormat.LINEAR

    def is_shape_inference_io(self, name):
        return False

    def get_tensor_shape(self, name):
        return self.shapes.get(name)

    def set_input_shape(self, name, shape):
        self.shapes[name] = tuple(shape)
        return True

    def get_tensor_address(self, name):
        return self.addresses.get(name)

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return True

    def set_output_allocator(self, name, allocator):
        self.allocator = allocator
        return True

    def execute_async_v3(self, stream):
        data = ctypes.string_at(self.addresses["pixels"], int(np.prod(self.shapes["pixels"])))
        (logits,) = self.session.run(None, {"pixels": np.frombuffer(data, np.uint8).reshape(self.shapes["pixels"])})
        self.allocator.notify_shape("logits", logits.shape)
        ctypes.memmove(self.allocator.reallocate_output("logits", 0, logits.nbytes, 0), logits.tobytes(), logits.nbytes)
        return True


def main():
    machine.cuda = lambda: machine.Cuda((machine.Gpu("A GPU", (8, 9), 2**33),), "13.0")
    load_library = ctypes.CDLL
    ctypes.CDLL = lambda name, *rest, **more: (
        CudaRuntime() if "cudart" in str(name) else load_library(name, *rest, **more)
    )
    trt.ICudaEngine = Engine
    trt.Runtime = lambda logger: SimpleNamespace(deserialize_cuda_engine=lambda plan: Engine())
    with Predictor(sys.argv[1], runtime="tensorrt-rtx", frontend="cpu") as predictor:
        print(json.dumps(predictor.logits(np.load(f"{sys.argv[1]}/probes.npz")["pixels"]).tolist()))
    assert "torch" not in sys.modules


if __name__ == "__main__":
    main()

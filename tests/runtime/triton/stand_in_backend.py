"""Stands in for NVIDIA's `dali` and `onnxruntime` back ends, which Triton's wheel lacks, with the same two libraries.

Triton's Python back end runs this file. It ignores PYTHONPATH, so two other variables name the folders.
"""

import json
import os
import sys
from pathlib import Path

sys.path.insert(0, os.environ["ENVIRONMENT_PACKAGES"])
sys.path.insert(0, os.environ["OLDER_NUMPY"])

import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, arguments):
        config = json.loads(arguments["model_config"])
        folder = Path(arguments["model_repository"], arguments["model_version"])
        (self.input,), self.outputs = ([each["name"] for each in config[side]] for side in ("input", "output"))
        if config["backend"] == "dali":
            self.pipeline, self.run = (folder / "model.dali").read_bytes(), self.decode
        else:
            import onnxruntime

            session = onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])
            self.run = lambda pixels: session.run(self.outputs, {self.input: pixels})

    def decode(self, files):
        from nvidia.dali import Pipeline

        pipeline = Pipeline.deserialize(self.pipeline, device_id=None, prefetch_queue_depth=1, batch_size=len(files))
        pipeline.feed_input(self.input, [np.array(file) for file in files])
        return [np.array(pipeline.run()[0].as_tensor())]

    def execute(self, requests):
        results = (self.run(triton.get_input_tensor_by_name(each, self.input).as_numpy()) for each in requests)
        return [triton.InferenceResponse(list(map(triton.Tensor, self.outputs, arrays))) for arrays in results]

"""What people would use in deploykit's place, each with its best settings and all the cores.

python benchmarks/peers.py MODEL FIT_LIST CHECK_LIST FOLDER    exports, quantizes with NNCF and evaluates both
"""

import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import timm_script
import torch
from common import WORK, has_vnni, listed

from deploykit.common.host.cpu import cores
from deploykit.common.host.libraries import import_onnxruntime, import_openvino, openvino_core

os.environ["NNCF_CI"] = "1"  # turns its telemetry off
cv2.setNumThreads(1)  # the files are spread over threads instead
ov = import_openvino()

Top5 = Callable[[Sequence[Path]], list[list[int]]]
Queue = Callable[[Iterable[np.ndarray]], list[np.ndarray]]


def best_five(logits: np.ndarray) -> list[int]:
    return np.argsort(-logits.ravel())[:5].tolist()


@contextmanager
def decoding_threads(count: int) -> Iterator[ThreadPoolExecutor]:
    """torch's own threads would spin against them."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    with ThreadPoolExecutor(count) as pool:
        yield pool
    torch.set_num_threads(before)


def in_batches(paths: Sequence[Path], batch: int) -> list[Sequence[Path]]:
    return [paths[at : at + batch] for at in range(0, len(paths), batch)]


def rate(run: Top5, files: Sequence[Path]) -> float:
    start = time.perf_counter()
    run(files)
    return len(files) / (time.perf_counter() - start)


def at_best_batch(peer_at: Callable[[int], Top5], files: Sequence[Path]) -> tuple[int, Top5]:
    peers = {batch: peer_at(batch) for batch in (1, 4, 8)}
    turns = [{batch: rate(peer, files) for batch, peer in peers.items()} for _ in range(3)]
    best = max(peers, key=lambda batch: statistics.median(turn[batch] for turn in turns))
    return best, peers[best]


class Peers:
    """Each is quantized once, on 256 files. Without VNNI each gets its own switch against saturation."""

    between_int8 = "f32"

    def __init__(
        self, name: str, fit: Sequence[Path] = (), folder: Path | None = None, module: torch.nn.Module | None = None
    ) -> None:
        self.model = module or timm_script.load(name)
        self.fit = timm_script.Files(fit or listed("fit.txt")[0][:256], self.model)
        self.folder = folder or WORK / f"peers-{name}-{'vnni' if has_vnni() else 'avx2'}"
        self.folder.mkdir(parents=True, exist_ok=True)

    def by_timm(self, path: Path) -> np.ndarray:
        return self.fit.read(path).numpy()[None]

    def by_opencv(self, path: Path, side: int | None = None) -> np.ndarray:
        return self.crop(cv2.imread(str(path)), side)

    def crop(self, bgr: np.ndarray, side: int | None = None) -> np.ndarray:
        config = self.model.pretrained_cfg
        side = side or config["input_size"][1]
        scale = int(side / config["crop_pct"]) / min(bgr.shape[:2])
        resized = cv2.resize(bgr, None, fx=scale, fy=scale)
        top, left = ((length - side) // 2 for length in resized.shape[:2])
        return cv2.cvtColor(resized[top : top + side, left : left + side], cv2.COLOR_BGR2RGB)[None]

    def float_graph(self) -> Path:
        if not (path := self.folder / "float.onnx").exists():
            example, batch = torch.stack([self.fit[0], self.fit[1]]), ({0: torch.export.Dim.DYNAMIC},)
            torch.onnx.export(
                self.model,
                (example,),
                path,
                input_names=["x"],
                dynamic_shapes=batch,
                external_data=False,
                verbose=False,
            )
        return path

    def eager(self) -> Top5:
        return partial(timm_script.top5, self.model)

    def onnxruntime(self, batch: int) -> Top5:
        ort = import_onnxruntime()
        if not (path := self.folder / "onnxruntime.onnx").exists():
            from onnxruntime import quantization

            feeds = ({"x": image.numpy()[None]} for image in self.fit)
            reader = type("Reader", (), {"get_next": lambda _: next(feeds, None)})()
            types = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QInt8}
            quantization.quantize_static(
                self.float_graph(), path, reader, per_channel=True, reduce_range=not has_vnni(), **types
            )
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1  # one call on each core beats all cores on each call
        session = ort.InferenceSession(path, options, ["CPUExecutionProvider"])

        def infer(paths: Sequence[Path]) -> np.ndarray:
            return session.run(None, {"x": np.concatenate([self.by_timm(path) for path in paths])})[0]

        def run(paths: Sequence[Path]) -> list[list[int]]:
            with decoding_threads(cores()) as pool:
                return [best_five(row) for logits in pool.map(infer, in_batches(paths, batch)) for row in logits]

        return run

    def nncf_graph(self) -> Path:
        if not (path := self.folder / "nncf.xml").exists():
            import nncf
            from openvino._offline_transformations import apply_moc_transformations

            fix = nncf.AdvancedQuantizationParameters(
                overflow_fix=nncf.OverflowFix.DISABLE if has_vnni() else nncf.OverflowFix.ENABLE
            )
            data = nncf.Dataset(self.fit, lambda image: image.numpy()[None])
            model = openvino_core().read_model(self.float_graph())
            apply_moc_transformations(model, cf=True)  # without folded constants, NNCF finds no biases to correct
            is_transformer = any(isinstance(part, torch.nn.LayerNorm) for part in self.model.modules())
            kind = nncf.ModelType.TRANSFORMER if is_transformer else None
            ov.save_model(
                nncf.quantize(model, data, subset_size=len(self.fit), model_type=kind, advanced_parameters=fix),
                path,
                compress_to_fp16=False,
            )
        return path

    def queue(self, graph: Path, takes_pixels: bool, batch: int = 1, side: int = 224) -> Queue:
        model = openvino_core().read_model(graph)
        model.reshape([batch, 3, side, side])
        if takes_pixels:
            steps, config = ov.preprocess.PrePostProcessor(model), self.model.pretrained_cfg
            steps.input().tensor().set_element_type(ov.Type.u8).set_layout(ov.Layout("NHWC"))
            steps.input().model().set_layout(ov.Layout("NCHW"))
            mean, std = ([255 * value for value in config[key]] for key in ("mean", "std"))
            steps.input().preprocess().convert_element_type(ov.Type.f32).mean(mean).scale(std)
            model = steps.build()
        settings = {
            "PERFORMANCE_HINT": "THROUGHPUT",
            "NUM_STREAMS": str(cores()),
            "ENABLE_CPU_PINNING": False,
            "INFERENCE_PRECISION_HINT": self.between_int8,
        }
        requests = ov.AsyncInferQueue(openvino_core().compile_model(model, "CPU", settings), 2 * cores())

        def run(inputs: Iterable[np.ndarray]) -> list[np.ndarray]:
            done = {}
            requests.set_callback(lambda request, at: done.update({at: request.get_output_tensor().data.copy()}))
            for at, one in enumerate(inputs):
                requests.start_async(one, at)
            requests.wait_all()
            return [done[at] for at in range(len(done))]

        return run

    def with_opencv(self, side: int, batch: int) -> Top5:
        """NNCF's graph, reshaped to this input size and batch."""
        return _from_files(partial(self.by_opencv, side=side), self.queue(self.nncf_graph(), True, batch, side), batch)

    def with_timm(self, graph: Path, batch: int) -> Top5:
        return _from_files(self.by_timm, self.queue(graph, False, batch), batch)


def _from_files(read: Callable[[Path], np.ndarray], infer: Queue, batch: int) -> Top5:
    """The graph's batch is fixed, so the last one is padded."""

    def read_batch(paths: Sequence[Path]) -> np.ndarray:
        images = [read(path) for path in paths]
        return np.concatenate(images + images[:1] * (batch - len(images)))

    def run(paths: Sequence[Path]) -> list[list[int]]:
        with decoding_threads(cores()) as pool:
            batches = pool.map(read_batch, in_batches(paths, batch))
            return [best_five(row) for logits in infer(batches) for row in logits][: len(paths)]

    return run


if __name__ == "__main__":
    peers, (files, labels) = Peers(sys.argv[1], listed(sys.argv[2])[0], Path(sys.argv[4])), listed(sys.argv[3])
    for graph in (peers.float_graph(), peers.nncf_graph()):
        print(graph.name, np.mean([row[0] for row in peers.with_timm(graph, 1)(files)] == np.array(labels)))

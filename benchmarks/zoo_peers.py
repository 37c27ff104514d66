"""What a careful user of OpenVINO would deploy in deploykit's place, for any network, behind OpenCV."""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import cv2
import numpy as np

from deploykit.common.bundle.manifest import Manifest
from deploykit.common.host.cpu import cores
from deploykit.common.host.libraries import import_openvino, openvino_core
from deploykit.common.host.machine import has_bfloat16

os.environ["NNCF_CI"] = "1"  # turns its telemetry off
cv2.setNumThreads(1)  # the files are spread over threads instead
ov = import_openvino()


@dataclass(frozen=True)
class Peer:
    name: str
    graph: Path
    floats: str
    """What OpenVINO computes in outside the int8 layers: `f32` or `bf16`."""

    @cache  # noqa: B019 - a benchmark keeps its few peers to the end
    def compiled(self, shape: tuple[int, ...], hint: str):
        model = openvino_core().read_model(self.graph)
        model.reshape(list(shape))
        settings = {"PERFORMANCE_HINT": hint, "INFERENCE_PRECISION_HINT": self.floats}
        if hint == "THROUGHPUT":
            settings |= {"NUM_STREAMS": str(cores()), "ENABLE_CPU_PINNING": False}
        return openvino_core().compile_model(model, "CPU", settings)

    def run(self, batches: Iterable[np.ndarray], shape: tuple[int, ...]) -> list[list[np.ndarray]]:
        """Returns the outputs of each batch, with a request in flight on every core."""
        requests, done = ov.AsyncInferQueue(self.compiled(shape, "THROUGHPUT"), 2 * cores()), {}
        requests.set_callback(lambda request, at: done.update({at: [t.data.copy() for t in request.output_tensors]}))
        for at, batch in enumerate(batches):
            requests.start_async(batch, at)
        requests.wait_all()
        return [done[at] for at in range(len(done))]

    def on_pixels(self, pixels: np.ndarray, batch: int) -> list[list[np.ndarray]]:
        return self.run(np.split(pixels, len(pixels) // batch), (batch, *pixels.shape[1:]))

    def as_bundle_outputs(self, pixels: np.ndarray) -> list[np.ndarray]:
        return [np.concatenate(each) for each in zip(*self.on_pixels(pixels, 1), strict=True)]

    def read(self, file: Path, manifest: Manifest) -> np.ndarray:
        return cv2.cvtColor(by_opencv(file, manifest), cv2.COLOR_BGR2RGB)

    def answer(self, outputs: Sequence[np.ndarray]) -> object:
        return np.argsort(-outputs[0])[..., :5]

    def on_files(self, files: Sequence[Path], manifest: Manifest, batch: int) -> None:
        def read(start: int) -> np.ndarray:
            return np.stack([self.read(file, manifest) for file in files[start : start + batch]])

        with ThreadPoolExecutor(cores()) as pool:
            batches = pool.map(read, range(0, len(files), batch))
            for outputs in self.run(batches, (batch, *manifest.input.shape)):
                self.answer(outputs)

    def one_at_a_time(self, files: Sequence[Path], manifest: Manifest) -> None:
        compiled = self.compiled((1, *manifest.input.shape), "LATENCY")
        for file in files:
            self.answer(compiled(self.read(file, manifest)[None], share_outputs=True))


class YoloxPeer(Peer):
    """Runs YOLOX's own file on OpenCV's BGR pixels, and decodes only the candidates that may reach the threshold."""

    SIDE, THRESHOLD, IOU = 416, 0.5, 0.65
    CELLS = np.float32([(x, y, step) for step in (8, 16, 32) for y, x in np.ndindex(416 // step, 416 // step)])

    @staticmethod
    def taking_pixels(file: Path, folder: Path) -> Path:
        steps = ov.preprocess.PrePostProcessor(openvino_core().read_model(file))
        steps.input().tensor().set_element_type(ov.Type.u8).set_layout(ov.Layout("NHWC"))
        steps.input().model().set_layout(ov.Layout("NCHW"))
        ov.save_model(steps.build(), folder / "own.xml", compress_to_fp16=False)
        return folder / "own.xml"

    def decoded(self, rows: np.ndarray, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the scores, and each box's top left corner and size."""
        sizes = np.exp(rows[..., 2:4]) * cells[:, 2:]
        corners = (rows[..., :2] + cells[:, :2]) * cells[:, 2:] - sizes / 2
        return rows[..., 4:5] * rows[..., 5:], np.concatenate([corners, sizes], axis=-1)

    def as_bundle_outputs(self, pixels: np.ndarray) -> list[np.ndarray]:
        (rows,) = super().as_bundle_outputs(np.ascontiguousarray(pixels[..., ::-1]))
        scores, boxes = self.decoded(rows, self.CELLS)
        boxes[..., 2:] += boxes[..., :2]
        return [scores, boxes / self.SIDE]

    def read(self, file: Path, manifest: Manifest) -> np.ndarray:
        return by_opencv(file, manifest)

    def answer(self, outputs: Sequence[np.ndarray]) -> object:
        found = []
        for rows in outputs[0]:
            likely = rows[:, 4] >= self.THRESHOLD
            scores, boxes = self.decoded(rows[likely], self.CELLS[likely])
            best, classes = scores.max(axis=1), scores.argmax(axis=1)
            found.append(
                cv2.dnn.NMSBoxesBatched(boxes.tolist(), best.tolist(), classes.tolist(), self.THRESHOLD, self.IOU)
            )
        return found


def by_opencv(file: Path, manifest: Manifest) -> np.ndarray:
    """The bundle's geometry, with OpenCV's usual resize, which does not antialias. It returns BGR."""
    bgr, spec = cv2.imread(str(file)), manifest.input
    window = manifest.preprocessing.window(*bgr.shape[:2], spec)
    resized = cv2.resize(bgr, (window.width, window.height))
    if window.top < 0 or window.left < 0 or window.height < spec.height or window.width < spec.width:
        top, left = -window.top, -window.left
        borders = (top, spec.height - window.height - top, left, spec.width - window.width - left)
        return cv2.copyMakeBorder(resized, *borders, cv2.BORDER_CONSTANT, value=manifest.preprocessing.border)
    return resized[window.top : window.top + spec.height, window.left : window.left + spec.width]


def peers_of(float_graph: Path, calibration: np.ndarray, folder: Path, kind: type[Peer] = Peer) -> list[Peer]:
    """OpenVINO's own default, and NNCF's int8 with its default settings and with its most careful ones."""
    floats = ("f32", "bf16") if has_bfloat16() else ("f32",)
    peers = [kind(f"OpenVINO {floats[-1]}", float_graph, floats[-1])]
    for preset in ("performance", "mixed"):
        graph = folder / f"nncf-{preset}.xml"
        if not graph.exists():
            ov.save_model(quantized_by_nncf(float_graph, calibration, preset), graph, compress_to_fp16=False)
        peers += [kind(f"NNCF {preset}, {each}", graph, each) for each in floats]
    return peers


def quantized_by_nncf(graph: Path, calibration: Sequence[np.ndarray], preset: str):
    import nncf
    from openvino._offline_transformations import apply_moc_transformations

    model = openvino_core().read_model(graph)
    model.reshape([1, *calibration[0].shape])
    apply_moc_transformations(model, cf=True)  # without folded constants, NNCF finds no biases and corrects none
    operators = {node.get_type_name() for node in model.get_ops()}
    is_transformer = "MVN" in operators
    has_vnni = "vnni" in Path("/proc/cpuinfo").read_text()
    return nncf.quantize(
        model,
        nncf.Dataset(calibration, lambda row: row[None]),
        subset_size=len(calibration),
        preset=nncf.QuantizationPreset(preset),
        fast_bias_correction=preset == "performance" or is_transformer,
        model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
        advanced_parameters=nncf.AdvancedQuantizationParameters(
            overflow_fix=nncf.OverflowFix.DISABLE if has_vnni else nncf.OverflowFix.ENABLE
        ),
    )


def seconds_in_turns(runs: dict[object, Callable[[], object]], turns: int) -> dict[object, list[float]]:
    """Times each run after a warm-up. They take turns, so that a noisy moment hits them all."""
    seconds: dict[object, list[float]] = {key: [] for key in runs}
    for _ in range(turns + 1):
        for key, run in runs.items():
            start = time.perf_counter()
            run()
            seconds[key].append(time.perf_counter() - start)
    return {key: times[1:] for key, times in seconds.items()}

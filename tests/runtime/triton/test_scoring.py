"""The graph that Triton gets decides as the task does. Its network here only passes the logits on."""

import numpy as np
import onnx
import pytest
import torch

from deploykit.common.core.classes import Classes
from deploykit.common.core.outputs import Meaning
from deploykit.common.host.libraries import import_onnxruntime
from deploykit.common.tasks.registry import make_task
from deploykit.common.tasks.segmentation import Segmentation
from deploykit.runtime.triton.scoring import added_outputs, with_added_outputs


def decisions(task, logits, folder):
    given, returned = (
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *logits.shape[1:]])
        for name in ("given", "logits")
    )
    graph = onnx.helper.make_graph([onnx.helper.make_node("Identity", ["given"], ["logits"])], "a", [given], [returned])
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 18)], ir_version=10)
    onnx.save(model, folder / "a.onnx")
    scored = with_added_outputs(folder / "a.onnx", task)
    onnx.checker.check_model(scored, full_check=True)
    session = import_onnxruntime().InferenceSession(scored, providers=["CPUExecutionProvider"])
    (found,) = session.run(["decisions"], {"given": logits.numpy()})
    assert found.shape[1:] == added_outputs(task)["decisions"]
    return found


def random_logits(*shape):
    return 15 * torch.randn(200, *shape, generator=torch.Generator().manual_seed(0))


def classes(count):
    return Classes(labels=tuple(map(str, range(count))))


@pytest.mark.parametrize("threshold", [None, 0, 0.1, 1 - 1e-9])
@pytest.mark.parametrize(("width", "score"), [(1, "sigmoid"), (2, "softmax"), (1, "none")])
def test_a_binary_model_says_yes_from_its_threshold_on(tmp_path, threshold, width, score):
    task = make_task(classes(2), Meaning("binary", width, score, threshold=threshold))
    logits = random_logits(width).div(10).sigmoid() if score == "none" else random_logits(width)
    best = [shown.predictions[0].index for shown in task.show(task.answers({"logits": logits.numpy()}), 1)]
    assert np.array_equal(decisions(task, logits, tmp_path), np.eye(2)[best])


def test_tags_and_boxes_reach_the_threshold_and_a_background_never_does(tmp_path):
    logits = random_logits(3)
    tagger = make_task(classes(3), Meaning("multilabel", 3, "sigmoid", threshold=0.9))
    assert np.array_equal(decisions(tagger, logits, tmp_path), logits.sigmoid() >= 0.9)

    logits = random_logits(7, 3)
    detector = make_task(classes(3), Meaning("detection", 3, threshold=0.2, locations=(7,), background="first"))
    assert np.array_equal(decisions(detector, logits, tmp_path), (logits.softmax(-1) >= 0.2) * torch.tensor([0, 1, 1]))


def test_a_segmenter_marks_its_foreground_from_the_threshold_on(tmp_path):
    logits = random_logits(2, 3, 4)
    task = Segmentation(classes(2), Meaning("segmentation", 2, threshold=0.9, locations=(3, 4)))
    assert np.array_equal(decisions(task, logits, tmp_path)[:, 1], logits.softmax(1)[:, 1] >= 0.9)

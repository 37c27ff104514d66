"""RT-DETR, RT-DETRv2 and D-FINE, against the processor and the post-processing of transformers."""

import numpy as np
import pytest
import torch

from deploykit.common.core.outputs import relative_error
from deploykit.compiler.graphs.capture import capture
from deploykit.compiler.quant.folding import op_of, submodule_of
from deploykit.compiler.quant.pact import Site
from deploykit.compiler.quant.simulation import Simulation
from deploykit.compiler.quant.widths import WidthRules, Widths
from deploykit.compiler.sources import hf_adapters
from deploykit.compiler.sources.source import KnownDetector
from tests.compiler.sources.modern_detrs import FAMILIES, modern_detr
from tests.compiler.sources.preparing import adapter_check, assert_same_boxes, prepared, shown
from tests.support import need, photo

SETTINGS = {"resize_to": 64, "mean": [0] * 3, "std": [1] * 3, "threshold": 0.01}
IMAGES = [photo().rotate(angle).resize((64, 64)) for angle in (0, 90, 180)]
PIXELS = np.stack(IMAGES)


@pytest.fixture(scope="module")
def hf():
    need("transformers", "hf")
    return __import__("transformers")


@pytest.mark.parametrize("family", FAMILIES)
def test_it_gives_the_boxes_of_its_processor_by_name_and_as_a_module(hf, tmp_path, monkeypatch, family):
    model, processor = modern_detr(hf, family), hf.RTDetrImageProcessor(size={"height": 64, "width": 64})
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    image = photo().resize((128, 64))
    (theirs,) = processor.post_process_object_detection(model(**processor(image, return_tensors="pt")), 0, [(64, 128)])
    theirs["boxes"] = theirs["boxes"].clamp(torch.zeros(4), torch.tensor([128.0, 64, 128, 64]))
    for ours in (prepared(f"hf:{tmp_path}", threshold=0.01), prepared(model, **SETTINGS)):
        assert_same_boxes(shown(ours, image).predictions, theirs, count=20)
        assert adapter_check(ours).verdict == "pass"

    monkeypatch.setattr(hf_adapters, "_known_detector", lambda _: KnownDetector("xywh", "sigmoid", "none"))
    assert adapter_check(prepared(model, **SETTINGS)).verdict == "fail"


@pytest.fixture(scope="module")
def d_fine(hf):
    """A prepared model and its program."""
    model = prepared(modern_detr(hf, "DFine", decoder_layers=1, tie_word_embeddings=False), **SETTINGS)
    return model, capture(model.network, model.spec)


def test_its_graph_takes_any_batch(d_fine):
    model, program = d_fine
    graph = program.module(check_guards=False)
    for pixels in map(torch.tensor, (PIXELS[:1], PIXELS)):
        theirs = model.original.module(pixels.permute(0, 3, 1, 2) / 255)
        torch.testing.assert_close(graph(pixels)[0], theirs.logits, atol=1e-3, rtol=0)


def test_only_the_inputs_of_layers_are_rounded_around_its_selection_sampling_and_decoding(d_fine):
    model, program = d_fine
    body = Simulation(program, model.objective, WidthRules(Widths(), True, {}, ())).body
    aten, sites = torch.ops.aten, [node for node in body.graph.nodes if isinstance(submodule_of(body, node), Site)]
    exact = {aten.topk, aten.max, aten.gather, aten.grid_sampler, aten.softmax, aten.sigmoid, aten.linear}
    assert exact <= {op_of(node) for node in body.graph.nodes}
    assert not exact & {op_of(reader) for site in sites for reader in site.users}


def test_the_order_of_its_queries_is_no_error_but_a_wrong_box_is(d_fine):
    model, _ = d_fine
    objective = model.objective
    teacher = {name: each.detach() for name, each in objective.named(model.network(torch.tensor(PIXELS))).items()}

    def errors(student):
        arrays = [{name: each.numpy() for name, each in outputs.items()} for outputs in (student, teacher)]
        return relative_error(*arrays), float(objective.distance(student, teacher).mean())

    rolled = {name: each.roll(3, dims=1) for name, each in teacher.items()}
    assert errors(rolled) == pytest.approx((0, 0), abs=1e-6)
    assert min(errors(rolled | {"boxes": teacher["boxes"]})) > 0.1
    assert min(errors({name: each[:, :1].expand_as(each) for name, each in teacher.items()})) > 0.1

"""The steps of an export that need no graph, which makes them quick."""

import numpy as np
import torch

from deploykit.common.config.recipes import build_recipe
from deploykit.compiler.export.original_stage import check_original
from deploykit.compiler.export.probing import eager_outputs, synthetic_probes
from deploykit.compiler.meaning.prepared import prepare_model
from deploykit.compiler.planning.plan import Given, plan_export


def prepared(model, transform=None, **flags):
    """`model` is a module or a name."""
    if isinstance(model, str):
        model, flags = None, flags | {"model": model}
    return prepare_model(plan_export(build_recipe(flags=flags), Given(model, transform)))


def adapter_check(model):
    (check,) = check_original(model, [synthetic_probes(model)])
    return check


def shown(model, image):
    """What a predictor would show for a PIL image."""
    read = model.reader.frontend.read(np.asarray(image))
    answers = model.task.answers(eager_outputs(model, np.stack(read.rows)))
    return model.task.show([model.task.merge(answers, model.reader.frontend.framings(read.sizes))], topk=5)[0]


def assert_same_boxes(predictions, theirs, count=3, pixels=0.5, score=2e-3):
    has_area = (theirs["boxes"][:, 2:] > theirs["boxes"][:, :2]).all(dim=1)
    best = torch.argsort(theirs["scores"] * has_area, descending=True)[:count]
    theirs = {name: values[best].detach().numpy() for name, values in theirs.items()}
    assert [each.index for each in predictions[:count]] == theirs["labels"].tolist()
    np.testing.assert_allclose([each.score for each in predictions[:count]], theirs["scores"], atol=score)
    np.testing.assert_allclose([each.box for each in predictions[:count]], theirs["boxes"], atol=pixels)

"""Makes a loader without a network, of which it needs only the reader and the kind of label."""

from pathlib import Path
from types import SimpleNamespace

import torch

from deploykit.common.config.recipes import build_recipe
from deploykit.compiler.meaning.reader import Reader
from deploykit.compiler.planning.plan import plan_training
from deploykit.compiler.training.data import FittingData
from deploykit.compiler.training.devices import World
from deploykit.compiler.training.setup import make_loader
from deploykit.runtime.media.cpu import CpuFrontEnd
from tests.support import OBJECTIVE


def loader_for(data, label_kind, spec, preprocessing, flags, rank, processes):
    plan = plan_training(build_recipe(flags=flags), Path("runs"))
    reader = Reader(CpuFrontEnd(spec, preprocessing, plan.recipe.sampling))
    model = SimpleNamespace(reader=reader, objective=OBJECTIVE, task=SimpleNamespace(label_kind=label_kind))
    world = World(torch.device("cpu"), rank, processes)
    return make_loader(plan.recipe, FittingData(data, data, data), model, world)

"""Makes a loader without a network, of which it needs only the reader and the kind of label."""

from pathlib import Path
from types import SimpleNamespace

import torch

from deploykit.config.recipes import build_recipe
from deploykit.media.cpu import CpuFrontEnd
from deploykit.preparing.data import FittingData
from deploykit.preparing.plan import plan_training
from deploykit.preparing.reader import Reader
from deploykit.training.setup import make_loader
from deploykit.training.world import World
from tests.support import OBJECTIVE


def loader_for(data, label_kind, spec, preprocessing, flags, rank, processes):
    plan = plan_training(build_recipe(flags=flags), Path("runs"))
    reader = Reader(CpuFrontEnd(spec, preprocessing, plan.model.sampling))
    model = SimpleNamespace(reader=reader, objective=OBJECTIVE, task=SimpleNamespace(label_kind=label_kind))
    world = World(torch.device("cpu"), rank, processes)
    return make_loader(plan.training, plan.seed, FittingData(data, data, data), model, world)

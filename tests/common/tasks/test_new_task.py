"""A task with its own kind of result needs no change outside its file and the registry."""

import json
from pathlib import Path

import pytest
from PIL import Image

from deploykit import Predictor
from deploykit.common.tasks import registry
from deploykit.common.tasks.base import Shown
from deploykit.common.tasks.embedding import Embedding


class Spot(Embedding):
    """It borrows its metrics, and has a point and an array for its result."""

    draws = True
    vector_key = None
    csv_columns = ("x", "y")

    def show(self, answers, topk):
        return [Shown(extras={"spot": [-1, 20], "heat": answer}) for answer in answers]

    def text_lines(self, result):
        yield "at {}, {}".format(*result.extras["spot"])

    def csv_rows(self, result):
        return [result.extras["spot"]]

    def draw(self, canvas, result, position):
        canvas.pen.circle(result.extras["spot"], 12, "white")


@pytest.fixture
def bundle(monkeypatch, cli):
    """The frozen classifier, with the task in the place of its own."""
    monkeypatch.setitem(registry.TASKS, "classification", Spot)
    monkeypatch.setattr("deploykit.common.tasks.embedding.EMBEDDING", "logits")
    Image.new("RGB", (64, 48)).save("a.png")
    return Path(__file__).parents[2] / "formats/1/bundle"


def test_the_command_line_prints_and_draws_as_the_task_says(cli, bundle):
    def printed(*flags):
        return cli("predict", "a.png", "-b", bundle, "--device", "cpu", *flags).out

    assert printed("--draw", "drawn") == "a.png\n  at -1, 20\n"
    assert [Image.open("drawn/a.jpg").getpixel((x, 20))[0] > 200 for x in (3, 40)] == [True, False]
    assert printed("--format", "csv") == "input,x,y,error\na.png,-1,20,\n"
    assert json.loads(printed("--format", "jsonl")) == {"input": "a.png", "predictions": [], "spot": [-1, 20]}


def test_an_array_reaches_python(bundle):
    with Predictor(bundle, device="cpu") as predictor:
        assert predictor.predict("a.png").extras["heat"].shape == (len(predictor.labels),)

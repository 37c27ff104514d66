import dataclasses
import gc
import pickle
import time
import tracemalloc
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice, repeat

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from deploykit import InputError, Predictor, Result, UsageError
from deploykit.runtime.inference.cascade import Cascade
from tests.support import LABELS, all_frames, leaves, need, tiny_model, write_video


@pytest.fixture(scope="module")
def predictor(float_bundle):
    with Predictor(float_bundle, device="cpu") as opened:
        yield opened


def eager_scores(images):
    model = tiny_model()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return model(torch.stack([transform(image) for image in images])).softmax(1).detach().numpy()


def scores_of(result):
    return [entry.score for entry in sorted(result.predictions, key=lambda entry: entry.index)]


def test_every_kind_of_input_gives_the_eager_models_answer(predictor, photos):
    path = photos / "03.jpg"
    (expected,) = eager_scores([Image.open(path)])
    for source in (path, str(path), path.read_bytes(), Image.open(path), np.asarray(Image.open(path))):
        result = predictor.predict(source, topk=99)
        assert scores_of(result) == pytest.approx(expected, abs=0.01)
        assert (result.predictions[0].label, result.frames) == (LABELS[expected.argmax()], None)
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.input = "other"


def test_a_video_averages_the_scores_of_eight_frames(predictor, tmp_path):
    path = write_video(tmp_path / "a.mp4", count=80)
    result = predictor.predict(path, topk=10)
    assert result.frames == (5, 15, 25, 35, 45, 55, 65, 75)
    expected = eager_scores(Image.fromarray(frame) for frame in all_frames(path)[5::10]).mean(0)
    assert scores_of(result) == pytest.approx(expected, abs=0.01)
    assert predictor.predict(path.read_bytes(), topk=10).predictions == result.predictions


def test_many_inputs_keep_their_order_and_a_bad_one_costs_only_itself(predictor, photos, tmp_path):
    inputs = sorted(photos.iterdir())
    inputs[5:5] = [tmp_path / "missing.jpg", write_video(tmp_path / "a.mp4")]
    outcomes = list(predictor.predict_many(inputs))
    assert [outcome.input for outcome in outcomes] == [str(path) for path in inputs]
    assert [type(outcome) for outcome in outcomes] == [Result] * 5 + [InputError] + [Result] * 26
    assert str(pickle.loads(pickle.dumps(outcomes.pop(5)))).startswith(str(inputs.pop(5)))
    for path, outcome in zip(inputs, outcomes, strict=True):
        assert scores_of(outcome) == pytest.approx(scores_of(predictor.predict(path)), abs=1e-5)


def test_an_endless_stream_is_read_only_a_little_ahead(predictor, photos):
    taken = count()
    outcomes = predictor.predict_many(photos / "00.jpg" for _ in taken)
    assert len(list(islice(outcomes, 10))) == 10
    assert next(taken) <= 10 + 8 * (2 * predictor._workers.cascade.workers + 2)


def test_memory_does_not_grow_with_the_number_of_inputs(predictor, photos):
    def held_after(inputs):
        deque(predictor.predict_many(repeat(photos / "00.jpg", inputs)), maxlen=0)
        gc.collect()
        return tracemalloc.get_traced_memory()

    tracemalloc.start()
    try:
        (held, peak), (later_held, later_peak) = held_after(200), held_after(2000)
    finally:
        tracemalloc.stop()
    assert later_held - held < 100_000
    assert later_peak - peak < 1_000_000  # the pixels alone would take 6 MB


@pytest.mark.parametrize("frontend", ["cpu", "dali"])
@pytest.mark.parametrize("bad", [b"\xff\xd8\xff\xe0 cut short", torch.zeros(2)], ids=["a cut JPEG", "a flat tensor"])
def test_an_error_that_is_kept_does_not_keep_its_batch_in_memory(float_bundle, frontend, bad):
    if frontend == "dali":
        need("nvidia.dali", "dali")
    good = np.zeros((40, 40, 3), np.uint8)
    still_there = weakref.ref(good)
    with Predictor(float_bundle, frontend=frontend, device="cpu") as predictor:
        _, error = predictor.predict_many([good, bad])
    del good
    gc.collect()
    assert isinstance(error, InputError)
    assert still_there() is None


def test_misuse_is_named(float_bundle, photos):
    with Predictor(float_bundle) as predictor:
        with pytest.raises(InputError, match=r"nowhere\.jpg: cannot be read: No such file"):
            predictor.predict("nowhere.jpg")
        with pytest.raises(UsageError, match="topk must be at least 1"):
            predictor.predict(photos / "00.jpg", topk=0)
        with pytest.raises(UsageError, match="several inputs"):
            predictor.predict_many("a.jpg")
    with pytest.raises(UsageError, match="closed"):
        predictor.predict(photos / "00.jpg")


def test_outputs_are_named_and_a_classifiers_are_its_logits(float_bundle):
    with Predictor(float_bundle) as predictor:
        outputs = predictor.outputs(leaves(2))
        assert list(outputs) == ["logits"]
        np.testing.assert_array_equal(outputs["logits"], predictor.logits(leaves(2)))


def test_one_image_given_as_many_inputs_is_refused_and_not_read_row_by_row(float_bundle):
    with Predictor(float_bundle) as predictor, pytest.raises(UsageError, match="for one, call predict"):
        predictor.predict_many(leaves(1)[0])


def test_threads_that_race_to_an_unpickled_predictor_share_one_engine(predictor, monkeypatch):
    opened = []
    open_cascade = Cascade.open

    def open_slowly(*arguments):
        opened.append(arguments)
        time.sleep(0.1)
        return open_cascade(*arguments)

    monkeypatch.setattr(Cascade, "open", open_slowly)
    with pickle.loads(pickle.dumps(predictor)) as copy, ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(copy.predict, leaves(4)))) == 4
    assert len(opened) == 1

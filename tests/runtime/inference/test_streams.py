"""`predict_many` over inputs that are live, and a Predictor across processes and signals."""

import pickle
import queue
import shutil
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from PIL import Image

from deploykit import BundleError, InputError, Predictor, UsageError
from deploykit.runtime.inference.streaming import AtRest
from deploykit.runtime.media.cpu import CpuFrontEnd
from tests.support import encoded, eventually, leaves, run_python, write_video

FRAMES = leaves(40)


@pytest.fixture(scope="module")
def predictor(float_bundle):
    with Predictor(float_bundle, device="cpu") as opened:
        yield opened


def scores(outcomes):
    return np.array([[entry.score for entry in outcome.predictions] for outcome in outcomes])


def one_array(_):
    buffer = np.empty_like(FRAMES[0])
    for frame in FRAMES:
        buffer[:] = frame
        yield buffer


def one_image(_):
    image = Image.fromarray(FRAMES[0]).copy()
    for frame in FRAMES:
        image.paste(Image.fromarray(frame))
        yield image


def one_bytearray(_):
    buffer = bytearray()
    for frame in FRAMES:
        buffer[:] = encoded(frame, "BMP")
        yield buffer


def one_file(folder):
    for frame in FRAMES:
        Image.fromarray(frame).save(folder / "frame.png")
        yield folder / "frame.png"
    (folder / "frame.png").unlink()


def images_that_close(folder):
    for path in one_file(folder):
        with Image.open(path) as image:
            yield image


@pytest.mark.parametrize("camera", [one_array, one_image, one_bytearray, one_file, images_that_close])
def test_an_input_is_taken_as_it_was_when_it_was_drawn(predictor, tmp_path, camera):
    expected = scores(predictor.predict(frame) for frame in FRAMES)
    assert scores(predictor.predict_many(camera(tmp_path))) == pytest.approx(expected, abs=1e-5)


def test_drawn_inputs_keep_their_names_and_their_errors(predictor, photos):
    broken = Image.open(photos / "00.jpg")
    broken.close()
    inputs = [photos / "00.jpg", "gone.jpg", broken, bytearray(b"words"), FRAMES[0]]
    outcomes = list(predictor.predict_many(iter(inputs)))
    assert [outcome.input for outcome in outcomes] == [str(inputs[0]), "gone.jpg", "<image>", "<bytearray>", "<array>"]
    assert [isinstance(outcome, InputError) for outcome in outcomes] == [False, True, True, True, False]


def test_a_generator_may_wait_for_each_answer(predictor):
    answers = queue.Queue()

    def camera():
        for frame in FRAMES[:9]:
            yield frame
            answers.get(timeout=60)

    count = 0
    for count, outcome in enumerate(predictor.predict_many(camera()), 1):  # noqa: B007
        answers.put(outcome)
    assert count == 9


@pytest.mark.parametrize("wrap", [iter, AtRest])
def test_the_answers_before_a_generator_fails_come_first(predictor, wrap):
    def failing():
        yield from FRAMES[:21]
        raise ConnectionError("the camera is gone")

    outcomes = []
    with pytest.raises(ConnectionError, match="camera is gone"):
        outcomes.extend(predictor.predict_many(wrap(failing())))
    assert len(outcomes) == 21


@pytest.mark.parametrize("wrap", [iter, list])
def test_closing_during_a_stream_is_our_own_error(float_bundle, wrap):
    predictor = Predictor(float_bundle, device="cpu")
    outcomes = predictor.predict_many(wrap([FRAMES[0]] * 5000))
    next(outcomes)
    predictor.close()
    with pytest.raises(UsageError, match="closed"):
        list(outcomes)


def test_closing_ends_a_stream_that_waits_for_its_next_input(float_bundle):
    predictor, waiting = Predictor(float_bundle, device="cpu"), queue.Queue()
    threading.Timer(0.2, predictor.close).start()
    with pytest.raises(UsageError, match="closed"):
        list(predictor.predict_many(iter(waiting.get, None)))
    waiting.put(None)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda own: own.predict(FRAMES[0], topk=2.0), "topk must be a whole number, not 2.0"),
        (lambda own: own.predict_many([], topk="2"), "topk must be a whole number"),
        (lambda own: own.predict_many(5), "takes several inputs"),
        (lambda own: own.predict_timeline("a.mp4", "1"), "number of seconds"),
        (lambda own: Predictor(None), "path of a folder"),
    ],
)
def test_an_argument_of_the_wrong_type_gets_a_sentence(predictor, call, message):
    with pytest.raises(UsageError, match=message):
        call(predictor)


def test_a_pickled_predictor_answers_alike_from_another_folder_and_never_with_another_model(own_bundle, monkeypatch):
    monkeypatch.chdir(own_bundle.parent)
    with Predictor("bundle", runtime="onnxruntime", device="cpu") as original:
        data, expected = pickle.dumps(original), original.predict(FRAMES[0])
    monkeypatch.chdir(own_bundle)
    with pickle.loads(data) as copy:
        assert copy.predict(FRAMES[0]) == expected
        assert copy.runtime == "onnxruntime"
    (own_bundle / "float.onnx").write_bytes(b"another model")
    with pytest.raises(BundleError, match="does not match its hash"):
        pickle.loads(data).predict(FRAMES[0])


FORKING = """
import multiprocessing, os, sys, numpy as np, deploykit

frame = np.arange(32 * 32 * 3, dtype=np.uint8).reshape(32, 32, 3)
inherited = deploykit.Predictor(sys.argv[1], device="cpu")

def best(predictor):
    return next(predictor.predict_many([frame])).predictions[0].index

def work(way):
    try:
        return best(inherited if way == "inherited" else deploykit.Predictor(sys.argv[1], runtime=way, device="cpu"))
    except deploykit.UnavailableError as error:
        return str(error)

print(best(inherited))
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(*pool.map(work, ["inherited", "auto", "openvino"]), sep="\\n", flush=True)
if os.fork() == 0:
    sys.exit(work("inherited") != best(inherited))  # an orderly exit must not hang either
print(os.wait()[1], best(inherited))
"""


def test_after_a_fork_a_predictor_works_or_says_at_once_why_not(float_bundle):
    run = run_python("-c", FORKING, float_bundle)
    parent, inherited, fresh, named, last = run.stdout.splitlines()
    assert inherited == fresh == parent
    assert 'start workers with the "spawn" method' in named
    assert last == f"0 {parent}"
    assert "Passed over: openvino" in run.stderr


# Decoding never ends here, so only a cancellation can end the command. It turns back before the end of the file:
# PyAV loses a signal that arrives in the microseconds in which it raises and catches its EOFError.
ENDLESS = """
import itertools, pathlib
from deploykit.runtime.media import container

def endless(own):
    pathlib.Path("decoding").touch()
    for _ in itertools.count():
        own.container.seek(0)
        for packet in itertools.islice(own.packets(), 50):
            yield from own.decode(packet)

container.OpenVideo.frames = endless
from deploykit.cli import main
main()
"""


@pytest.mark.parametrize(
    ("number", "flags"),
    [(signal.SIGINT, []), (signal.SIGTERM, ["--output", "o"]), (signal.SIGINT, ["--window", "1e9"])],
)
def test_a_signal_stops_a_video_that_is_being_decoded(float_bundle, tmp_path, number, flags):
    write_video(tmp_path / "a.avi", codec="mpeg4")
    command = [sys.executable, "-c", ENDLESS, "predict", "a.avi", "-b", float_bundle, "--device", "cpu", *flags]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),  # a background job ignores it
    ) as process:
        try:
            eventually((tmp_path / "decoding").exists)
            process.send_signal(number)
            assert process.wait(60) == 128 + number
        finally:
            process.kill()
        assert b"Traceback" not in process.stderr.read()


@pytest.mark.parametrize("given_as", [list, iter])
def test_each_video_is_a_task_of_its_own_and_photos_stay_together(
    float_bundle, photos, tmp_path, monkeypatch, given_as
):
    still, video = photos / "00.jpg", write_video(tmp_path / "a.mp4", 10)
    nameless = shutil.copy(video, tmp_path / "clip")
    inputs = [video, video.read_bytes(), nameless, video, still, still.read_bytes(), still, still]
    sizes, load = [], CpuFrontEnd.load
    monkeypatch.setattr(CpuFrontEnd, "load", lambda own, sources: sizes.append(len(sources)) or load(own, sources))
    with Predictor(float_bundle, frontend="cpu") as predictor:
        results = list(predictor.predict_many(given_as(inputs)))
    assert [result.frames is not None for result in results] == [True] * 4 + [False] * 4
    assert sorted(sizes)[:4] == [1, 1, 1, 1]
    assert given_as is iter or max(sizes) == 4

import json
import os
import subprocess
import sys

import psutil
import pytest
from filelock import FileLock

from deploykit import Limits, Predictor
from deploykit.common.bundle.reader import Bundle
from deploykit.runtime.bulk import ray_job
from tests.support import eventually, leaves, need

COUNT = 1500


@pytest.fixture
def job(tmp_path, photos, int8_bundle, cli):
    """A list with repeats and a missing file, the command that runs it, and what an unbroken run prints."""
    names = [f"{photos}/{number % 30:02}.jpg" for number in range(COUNT)]
    names[7] = "missing.jpg"
    (tmp_path / "list.txt").write_text("\n".join(names))
    arguments = ["predict", "--from-list", "list.txt", "-b", str(int8_bundle), "--device", "cpu"]
    return [*arguments, "--output", "out.jsonl"], cli(*arguments, "--format", "jsonl").out


def started(arguments, folder):
    return subprocess.Popen(
        [sys.executable, "-m", "deploykit", *arguments], cwd=folder, stderr=subprocess.PIPE, text=True
    )


def lines_in(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


def test_resume_after_a_kill_gives_each_input_exactly_one_line(job, cli, tmp_path):
    (arguments, expected), out = job, tmp_path / "out.jsonl"
    with started(arguments, tmp_path) as process:
        eventually(lambda: lines_in(out) > 10)
        process.kill()
    assert lines_in(out) < COUNT
    os.truncate(out, out.stat().st_size - 20)  # as if it was killed within a write

    assert "go on with --resume" in cli(*arguments).err
    assert "begun with another bundle, --topk or --threshold" in cli(*arguments, "--resume", "--topk", 1).err
    for _ in range(2):  # the second has nothing to do
        run = cli(*arguments, "--resume")
        assert (run.status, out.read_text()) == (1, expected)
        assert f": {COUNT}. Errors among them: 1." in run.err


@pytest.mark.parametrize(
    "content", ['{"input": "other.jpg", "error": "is empty"}\n', "my notes", "[1]\n", '{"input": 1}']
)
def test_resume_leaves_alone_a_file_that_is_not_this_jobs(cli, int8_bundle, photos, tmp_path, content):
    (tmp_path / "out.jsonl").write_text(content)
    run = cli("predict", photos, "-b", int8_bundle, "--output", "out.jsonl", "--resume")
    assert (run.status, "Line 1 of out.jsonl" in run.err, (tmp_path / "out.jsonl").read_text()) == (2, True, content)


def test_two_jobs_cannot_write_one_file(cli, int8_bundle, photos, tmp_path):
    with FileLock(tmp_path / "out.jsonl.lock"):
        assert "Another job is writing" in cli("predict", photos, "-b", int8_bundle, "--output", "out.jsonl").err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "nothing to classify"),
        (["a.jpg", "--resume"], "--resume needs --output"),
        (["--ray", "a.jpg"], "--ray needs --output"),
        (["a.jpg", "--output", "o", "--format", "csv"], "redirect stdout"),
    ],
)
def test_flags_that_do_not_go_together_are_refused(cli, arguments, cause):
    run = cli("predict", *arguments)
    assert run.status == 2
    assert cause in run.err


def test_an_actor_runs_whole_batches_after_its_files_are_gone(float_bundle, tmp_path, monkeypatch, caplog):
    """An earlier run has stored the self-check, but has compiled for another number of threads."""
    monkeypatch.setenv("DEPLOYKIT_CACHE", str(tmp_path))
    options = {"runtime": "openvino", "frontend": "cpu", "device": "cpu", "precision": "auto"}
    options |= {"threshold": None, "keyframes": False}
    monkeypatch.setenv("DEPLOYKIT_THREADS", "2")
    Predictor(float_bundle, **options).close()
    monkeypatch.setenv("DEPLOYKIT_THREADS", "1")
    options["only_classes"] = None
    cascade = ray_job._open_shipped(ray_job._bundle_files(Bundle.open(float_bundle)), options, Limits())
    cascade.engine.run(leaves(4))
    assert "one input at a time" not in caplog.text


def test_a_ray_job_with_a_worker_killed_half_way_loses_and_repeats_nothing(job, tmp_path):
    need("ray", "ray")
    (arguments, expected), out = job, tmp_path / "out.jsonl"
    with started([*arguments, "--ray"], tmp_path) as process:
        eventually(lambda: lines_in(out) > 100 or process.poll() is not None)
        driver = psutil.Process(process.pid)
        driver.suspend()  # so that the job cannot end before the kill
        family = driver.children(recursive=True)
        listening = {each.laddr.ip for child in family for each in child.net_connections() if each.status == "LISTEN"}
        victim = next(child for child in family if "MapWorker" in " ".join(child.cmdline()))
        assert lines_in(out) < COUNT
        victim.kill()
        driver.resume()
        said = process.communicate(timeout=300)[1]
    assert listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert list(map(json.loads, out.read_text().splitlines())) == list(map(json.loads, expected.splitlines())), said
    assert (process.returncode, "in int8 on openvino" in said) == (1, True)

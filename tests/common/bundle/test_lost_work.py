"""A full disk, a mount point, and jobs that meet each other."""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import deploykit
from deploykit.api import evaluation
from deploykit.common.bundle.reader import Bundle
from deploykit.common.bundle.writer import staged
from deploykit.runtime.checks.evaluation import decide_all
from tests.support import run_python


def replace_bundle(destination, source):
    with staged(destination) as new:
        shutil.copytree(source, new.folder, dirs_exist_ok=True)


@pytest.mark.parametrize("name", ["results.jsonl", "jobs/results.jsonl"])
def test_a_file_that_is_open_in_the_bundle_gets_all_its_lines_across_an_export(own_bundle, int8_bundle, name):
    (own_bundle / "jobs").mkdir()
    with (own_bundle / name).open("a", buffering=1) as results:
        results.write("before\n")
        replace_bundle(own_bundle, int8_bundle)
        results.write("after\n")
    assert (own_bundle / name).read_text() == "before\nafter\n"
    assert Bundle.open(own_bundle).manifest.quantization.method == "pact"


def test_a_kill_right_after_the_swap_loses_none_of_the_users_files(own_bundle, int8_bundle):
    (own_bundle / "notes.txt").write_text("mine")
    script = (
        "import os, pathlib, shutil, sys; from deploykit.common.bundle import writer\n"
        "writer._salvage = lambda *_, **__: os.kill(os.getpid(), 9)\n"
        "with writer.staged(pathlib.Path(sys.argv[1])) as new:\n"
        "    shutil.copytree(sys.argv[2], new.folder, dirs_exist_ok=True)"
    )
    run_python("-c", script, own_bundle, int8_bundle)
    (own_bundle / "notes.txt").write_text("later")
    replace_bundle(own_bundle, int8_bundle)
    assert [(own_bundle / name).read_text() for name in ("notes.txt", "notes-2.txt")] == ["later", "mine"]
    assert list(own_bundle.parent.iterdir()) == [own_bundle]


@pytest.fixture
def volume(tmp_path, monkeypatch):
    """A folder that nothing can be renamed into or out of, as the kernel treats a mount point. Mounting needs root."""
    (folder := tmp_path / "volume").mkdir()
    (folder / "lost+found").mkdir()
    rename = os.rename

    def within_one_mount(source, target):
        if Path(source) == folder or Path(source).is_relative_to(folder) != Path(target).is_relative_to(folder):
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
        rename(source, target)

    monkeypatch.setattr(os, "rename", within_one_mount)
    monkeypatch.setattr(os, "replace", within_one_mount)
    return folder


def test_a_mount_point_takes_a_bundle_and_then_another(volume, int8_bundle, float_bundle):
    identity = volume.stat().st_ino
    replace_bundle(volume, int8_bundle)
    (volume / "notes.txt").write_text("mine")
    replace_bundle(volume, float_bundle)
    Bundle.open(volume).check_hashes()
    assert {path.name for path in volume.iterdir()} == {*os.listdir(float_bundle), "lost+found", "notes.txt"}  # noqa: PTH208
    assert volume.stat().st_ino == identity
    with staged(volume) as new:
        assert new.failed_report.parent == volume


def test_a_finished_job_is_not_continued_with_another_bundle(cli, photos, float_bundle, int8_bundle):
    first, second = photos / "00.jpg", photos / "01.jpg"
    assert cli("predict", first, "-b", float_bundle, "--output", "out").status == 0
    run = cli("predict", first, second, "-b", int8_bundle, "--output", "out", "--resume")
    assert run.status == 2
    assert "begun with another bundle" in run.err
    assert cli("predict", first, second, "-b", float_bundle, "--output", "out", "--resume").status == 0


@pytest.mark.parametrize(("recorded", "status", "lines"), [("float32", 2, 1), ("auto", 0, 2)])
def test_a_job_goes_on_only_in_the_precision_that_began_it(cli, photos, int8_bundle, recorded, status, lines):
    """As where `auto` was float32 on the first host. Format 1 first recorded `auto` itself."""
    flags = ("-b", int8_bundle, "--device", "cpu", "--output", "out")
    cli("predict", photos / "00.jpg", *flags)
    record = json.loads(Path("out.job").read_text())
    assert record["precision"] == "int8"
    Path("out.job").write_text(json.dumps(record | {"precision": recorded}))
    assert cli("predict", photos / "00.jpg", photos / "01.jpg", *flags, "--resume").status == status
    assert len(Path("out").read_text().splitlines()) == lines


def with_room_for(size_bytes, *arguments, **options):
    """Runs a command in which no file can grow past this size."""
    script = (
        "import resource; from deploykit.cli import main\n"
        f"resource.setrlimit(resource.RLIMIT_FSIZE, ({size_bytes}, {size_bytes})); main()"
    )
    root = {"PYTHONPATH": str(Path(__file__).parents[3]), "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | root, stderr=subprocess.PIPE, text=True, **options)


def test_a_full_disk_names_the_results_and_the_job_resumes(cli, photos, float_bundle):
    arguments = ("predict", photos, "-b", float_bundle, "--device", "cpu", "--output", "out.jsonl")
    run = with_room_for(3000, *arguments)
    assert run.returncode == 1
    assert run.stderr.splitlines()[-1].startswith("error: Cannot write out.jsonl: ")
    assert run.stderr.endswith("free some space, and go on with --resume.\n")
    assert cli(*arguments, "--resume").status == 0
    assert len(Path("out.jsonl").read_text().splitlines()) == 30


def test_a_full_disk_names_the_bundle(tmp_path):
    run = with_room_for(20_000, "export", "tests.support:tiny_model", "-o", tmp_path / "b")
    assert run.stderr.splitlines()[-1].startswith(f"error: Cannot write {tmp_path / 'b'}: ")
    assert list(tmp_path.iterdir()) == []


def test_a_threshold_is_not_stored_in_a_bundle_that_was_replaced_meanwhile(cli, detector_bundle, scenes, monkeypatch):
    def replaced_while_measuring(*arguments):
        decided = decide_all(*arguments)
        deploykit.pack(detector_bundle, "live")
        return decided

    shutil.copytree(detector_bundle, "live")
    monkeypatch.setattr(evaluation, "decide_all", replaced_while_measuring)
    run = cli("eval", scenes / "coco.json", "-b", "live", "--device", "cpu", "--threshold", 0.3, "--save")
    assert (run.status, "0.3, which is for the earlier version, was not stored" in run.err) == (1, True)
    assert Bundle.open("live").version == deploykit.pack(detector_bundle, "other").version


@pytest.mark.parametrize("name", ["out.lock", "out.job"])
def test_a_job_leaves_alone_a_users_file_with_the_name_of_its_lock_or_record(cli, photos, float_bundle, name):
    Path(name).write_text("mine")
    run = cli("predict", photos, "-b", float_bundle, "--output", "out")
    assert (run.status, name in run.err, Path(name).read_text()) == (2, True, "mine")

import signal

import pytest

from deploykit import UsageError
from deploykit.common.bundle import writer
from deploykit.common.bundle.writer import staged
from tests.support import run_python


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt])
def test_a_failed_export_leaves_the_old_bundle_and_nothing_else(own_bundle, failure):
    def fail():
        with staged(own_bundle) as new:
            (new.folder / "float.onnx").write_text("half")
            raise failure

    before = contents(own_bundle.parent)
    with pytest.raises(failure):
        fail()
    assert contents(own_bundle.parent) == before


def test_a_killed_export_leaves_the_old_bundle_and_the_next_one_clears_up(own_bundle):
    before = contents(own_bundle)
    script = (
        "import os, pathlib, sys; from deploykit.common.bundle.writer import staged\n"
        "with staged(pathlib.Path(sys.argv[1])) as new: (new.folder / 'a').touch(); os.kill(os.getpid(), 9)"
    )
    assert run_python("-c", script, own_bundle).returncode == -signal.SIGKILL
    assert contents(own_bundle) == before
    assert len(list(own_bundle.parent.iterdir())) == 2
    with staged(own_bundle):
        pass
    assert list(own_bundle.parent.iterdir()) == [own_bundle]


@pytest.mark.parametrize("can_exchange", [True, False])
def test_replacing_a_bundle_keeps_the_users_own_files(own_bundle, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(writer, "_exchange", lambda *_: False)
    (own_bundle / "notes").mkdir()
    (own_bundle / "notes/a.txt").write_text("mine")
    with staged(own_bundle) as new:
        (new.folder / "float.onnx").write_text("new")
    assert contents(own_bundle.parent) == {"bundle/float.onnx": b"new", "bundle/notes/a.txt": b"mine"}


@pytest.mark.parametrize("name", ["out", "out/thesis.txt", "out/manifest.json"])
def test_what_is_not_a_bundle_is_never_replaced(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"name": "a web app"}')
    with pytest.raises(UsageError, match="is not a bundle"), staged(tmp_path / "out"):
        pass
    assert list(contents(tmp_path)) == [name]


def test_a_bundle_whose_list_of_files_is_damaged_is_left_alone(tmp_path):
    (tmp_path / "manifest.json").write_text('{"format": "deploykit-bundle", "files": null}')
    with pytest.raises(UsageError, match="left alone"), staged(tmp_path):
        pass


def test_the_current_folder_is_never_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match="holds the current folder"), staged(tmp_path):
        pass


def test_a_workspace_that_a_kill_left_without_its_lock_is_cleared(own_bundle):
    (left := own_bundle.with_name(".bundle.partial-abc") / "swapped").mkdir(parents=True)
    (left / "float.onnx").write_text("old")
    with staged(own_bundle):
        pass
    assert list(own_bundle.parent.iterdir()) == [own_bundle]


@pytest.mark.parametrize("is_ours", [True, False])
def test_the_report_of_a_failure_replaces_only_an_earlier_report(own_bundle, is_ours):
    earlier = own_bundle.with_name("bundle.failed.html")
    earlier.write_bytes((own_bundle / "report.html").read_bytes() if is_ours else b"<title>mine</title>")
    with staged(own_bundle) as new:
        assert new.failed_report.name == ("bundle.failed.html" if is_ours else "bundle.failed-2.html")

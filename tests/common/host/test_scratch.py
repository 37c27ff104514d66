import signal
from concurrent.futures import ThreadPoolExecutor

from deploykit.common.host.scratch import scratch_folder, write_atomically
from tests.support import run_python


def test_the_next_write_removes_what_a_killed_one_left_but_not_what_is_in_use(tmp_path):
    script = (
        "import os, pathlib, sys; from deploykit.common.host.scratch import replacing\n"
        "with replacing(pathlib.Path(sys.argv[1])) as file: file.write(b'half'); os.kill(os.getpid(), 9)"
    )
    with scratch_folder(tmp_path) as in_use:
        assert run_python("-c", script, tmp_path / "best.pt").returncode == -signal.SIGKILL
        assert len(list(tmp_path.iterdir())) == 2
        write_atomically(tmp_path / "last.pt", b"whole")
        assert set(tmp_path.iterdir()) == {in_use, tmp_path / "last.pt"}
    assert list(tmp_path.iterdir()) == [tmp_path / "last.pt"]


def test_writers_in_one_folder_do_not_clear_away_each_others_work(tmp_path):
    names = [str(number) for number in range(100)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: write_atomically(tmp_path / name, name.encode()), names))
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: name for name in names}

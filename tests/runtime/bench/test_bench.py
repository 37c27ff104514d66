"""What is reported and stored. No speed is asserted."""

import json

import pytest

from deploykit import Predictor, UsageError
from deploykit.common.bundle.reader import Bundle
from deploykit.common.host import cpu
from deploykit.runtime.bench import tune
from deploykit.runtime.engines import engine_cache
from deploykit.runtime.engines.registry import open_runtime
from tests.support import leaves, write_video


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DEPLOYKIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_bench_reports_each_runtime_and_batch_size(cli, int8_bundle):
    result = json.loads(cli("bench", "-b", int8_bundle, "--seconds", 0.01, "--device", "cpu", "--json").out)
    rows = [(row["runtime"], row["precision"], row["batch_size"]) for row in result["network"]]
    runtimes = (("openvino", "int8"), ("onnxruntime", "int8"), ("torch", "float32"), ("torchscript", "float32"))
    assert rows == [(*runtime, size) for runtime in runtimes for size in (1, 4)]
    assert all(0 < row["p50_ms"] <= row["p99_ms"] for row in result["network"])
    assert all(value > 0 for value in result["whole"].values() if not isinstance(value, str))


def test_bench_takes_videos_and_leaves_out_a_bad_file(cli, int8_bundle, tmp_path):
    (tmp_path / "mine").mkdir()
    write_video(tmp_path / "mine/b.mp4")
    (tmp_path / "mine/a.jpg").touch()
    run = cli("bench", "mine", "-b", int8_bundle, "--seconds", 0.01, "--runtime", "openvino")
    assert ("(1 of mine)" in run.out, "a.jpg: is empty" in run.err) == (True, True)
    assert cli("bench", "-b", int8_bundle, "--batch-size", 5).status == 2


def test_auto_uses_what_tune_found_on_this_machine_only(cli, int8_bundle, monkeypatch, cache, caplog):
    def rate(engine, batch, seconds):
        return (1 + (engine.name == "onnxruntime")) * (1 + (len(batch) == 2)) / engine.lanes

    monkeypatch.setenv("DEPLOYKIT_THREADS", "2")
    monkeypatch.setattr(tune, "network_rate", rate)
    result = json.loads(cli("bench", "-b", int8_bundle, "--tune", "--seconds", 0.01, "--device", "cpu", "--json").out)
    assert result["tuned"]["onnxruntime"] == {"threads": 1, "streams": 1, "batch_size": 2}
    engine = open_runtime(Bundle.open(int8_bundle), device="cpu")
    assert (engine.name, engine.lanes, engine.batch_size, result["whole"]["runtime"]) == (
        "onnxruntime",
        1,
        2,
        "onnxruntime",
    )
    assert open_runtime(Bundle.open(int8_bundle), "openvino").compiled.get_property("NUM_STREAMS") == 1

    monkeypatch.setenv("DEPLOYKIT_THREADS", "3")
    assert Predictor(int8_bundle, device="cpu").runtime == "openvino"
    monkeypatch.setenv("DEPLOYKIT_THREADS", "2")
    next(cache.glob("tuning/*")).write_text("[")
    assert Predictor(int8_bundle, device="cpu").runtime == "openvino"
    assert "is damaged and not used" in caplog.text


def test_an_openvino_engine_is_cached_and_gives_the_same_logits(cli, int8_bundle, cache, caplog):
    built = Predictor(int8_bundle, runtime="openvino").logits(leaves(3))
    paths = list(cache.glob("engines/*.engine"))
    assert len(paths) == 2  # for one input, and for whole batches
    compiled = cli("compile", "-b", int8_bundle, "--runtime", "openvino").out
    assert all(str(path) in compiled for path in paths)
    written = [path.stat().st_ino for path in paths]
    assert (Predictor(int8_bundle, runtime="openvino").logits(leaves(3)) == built).all()
    assert [path.stat().st_ino for path in paths] == written
    for path in paths:
        path.write_bytes(path.read_bytes()[:-9])
    assert (Predictor(int8_bundle, runtime="openvino").logits(leaves(3)) == built).all()
    assert "is damaged, so it is rebuilt" in caplog.text


def test_old_openvino_engines_make_room(int8_bundle, cache, monkeypatch):
    monkeypatch.setattr(engine_cache, "_QUICK_ENGINES_BYTES", 1)
    Predictor(int8_bundle, runtime="openvino", precision="float32")
    newest = open_runtime(Bundle.open(int8_bundle), "openvino").compile_all()[-1]
    assert list(cache.glob("engines/*.engine")) == [newest.path]


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "50000 100000"}, 1),
        ("0::/a", {"a/cpu.max": "max 100000"}, None),
        (
            "4:cpu,cpuacct:/docker/x",
            {"cpu,cpuacct/cpu.cfs_quota_us": "300000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"},
            3,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_a_containers_quota_is_read(tmp_path, membership, files, expected):
    for name, text in (files | {"membership": f"5:memory:/\n{membership}\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpu.cpu_quota(tmp_path / "membership", tmp_path) == expected


def test_thread_pools_follow_the_quota(int8_bundle, monkeypatch):
    monkeypatch.setattr(cpu, "cpu_quota", lambda: 1)
    assert open_runtime(Bundle.open(int8_bundle), "openvino").compiled.get_property("INFERENCE_NUM_THREADS") == 1
    monkeypatch.setenv("DEPLOYKIT_THREADS", "all")
    with pytest.raises(UsageError, match="DEPLOYKIT_THREADS is 'all'"):
        cpu.cores()

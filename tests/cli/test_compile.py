from pathlib import Path

from tests.support import need


def test_an_engine_replaces_only_an_earlier_engine(cli, float_bundle):
    need("tensorrt_rtx", "tensorrt-rtx")
    command = ("compile", "-b", float_bundle, "--runtime", "tensorrt-rtx", "-o", "a.plan")
    assert [cli(*command).status for _ in range(2)] == [0, 0]
    Path("a.plan").write_text("mine")
    assert ("is left alone" in cli(*command).err, Path("a.plan").read_text()) == (True, "mine")

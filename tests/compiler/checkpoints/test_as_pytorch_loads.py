"""The reference is the module's own `load_state_dict`, followed by `eval()`."""

import bz2
import collections
import gzip
import io
import json
import lzma
import pickle
import re
import struct
import tarfile

import pytest
import safetensors.torch
import timm
import torch
import torchvision
from torch import nn
from torch.nn.utils import parametrizations, prune

from deploykit import ModelError
from deploykit.common.config.recipes import build_recipe
from deploykit.compiler.checkpoints.reading import read_checkpoint
from deploykit.compiler.sources.loading import load_model

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

X = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
Best = collections.namedtuple("Best", "epoch weights")


def small(change=lambda layer: layer, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(change(nn.Conv2d(3, 4, 8)), nn.Flatten(), change(nn.Linear(4, 5)))


def pruned(layer):
    return prune.l1_unstructured(layer, "weight", 0.5)


def plain(layer):
    return layer


@pytest.fixture
def load(tmp_path):
    def run(content, module, name="a.pt", **flags):
        if content is not None:
            torch.save(content, tmp_path / name)
        return load_model(build_recipe(flags={"checkpoint": tmp_path / name, **flags}), module).module

    return run


@pytest.mark.parametrize(
    ("saved_as", "built_as"),
    [
        (nn.utils.weight_norm, parametrizations.weight_norm),
        (nn.utils.weight_norm, nn.utils.weight_norm),
        (nn.utils.weight_norm, plain),
        (lambda layer: nn.utils.weight_norm(layer, dim=None), plain),
        (parametrizations.weight_norm, plain),
        (nn.utils.spectral_norm, nn.utils.spectral_norm),
        (nn.utils.spectral_norm, plain),
        (parametrizations.spectral_norm, plain),
        (parametrizations.spectral_norm, parametrizations.spectral_norm),
        (pruned, plain),
        (pruned, pruned),
    ],
)
def test_reparametrised_weights_give_the_saved_models_answers(load, saved_as, built_as):
    saved = small(saved_as).eval()
    with torch.no_grad():
        for parameter in saved.parameters():
            parameter.mul_(torch.rand_like(parameter) + 0.5)
    content = {"state_dict": nn.DataParallel(saved).cpu().state_dict()}
    torch.testing.assert_close(load(content, small(built_as, seed=1))(X), saved(X))


@pytest.mark.parametrize("normalise", [nn.utils.spectral_norm, parametrizations.spectral_norm])
@pytest.mark.parametrize(("layer", "dim"), [(nn.Conv2d, None), (nn.ConvTranspose2d, None), (nn.Conv2d, 1)])
def test_spectral_norm_is_folded_along_the_right_axis_of_a_square_weight(load, normalise, layer, dim):
    torch.manual_seed(0)
    saved = nn.Sequential(normalise(layer(3, 3, 2, bias=False), dim=dim))
    for _ in range(10):
        saved(X)  # each training step runs a power iteration
    loaded = load(saved.state_dict(), nn.Sequential(layer(3, 3, 2, bias=False)))
    torch.testing.assert_close(loaded(X), saved.eval()(X))


class MergesOnEval(nn.Linear):
    """As a low-rank adapter does."""

    def __init__(self):
        super().__init__(8, 2)
        self.update = nn.Parameter(torch.randn(2, 8))

    def train(self, mode=True):
        if self.training and not mode:
            self.weight.data += self.update.data
        return super().train(mode)


class HasExtraState(nn.Linear):
    def __init__(self, temperature=1.0):
        super().__init__(8, 2)
        self.temperature = temperature

    def get_extra_state(self):
        return {"temperature": self.temperature}

    def set_extra_state(self, state):
        self.temperature = state["temperature"]

    def forward(self, x):
        return super().forward(x) / self.temperature


class Resizes(nn.Module):
    """Takes a buffer of any length from its checkpoint."""

    def __init__(self, length=1):
        super().__init__()
        self.register_buffer("offsets", torch.randn(length))

    def _load_from_state_dict(self, state, prefix, *rest):
        self.offsets = torch.empty_like(state[f"{prefix}offsets"])
        super()._load_from_state_dict(state, prefix, *rest)

    def forward(self, x):
        return x + self.offsets


@pytest.mark.parametrize(
    ("saved", "fresh"),
    [
        (MergesOnEval, MergesOnEval),
        (lambda: HasExtraState(3.0), HasExtraState),
        (lambda: Resizes(8), Resizes),
    ],
)
def test_a_modules_own_ways_of_loading_take_part(load, saved, fresh):
    state, reference = saved().state_dict(), fresh()
    reference.load_state_dict(state)
    torch.testing.assert_close(load(state, fresh())(X), reference.eval()(X))


def test_a_lazy_module_takes_its_shape_from_the_checkpoint(load):
    saved = nn.Linear(8, 2)
    torch.testing.assert_close(load(saved.state_dict(), nn.LazyLinear(2))(X), saved(X))


def test_a_model_that_wants_a_version_loads_from_a_file_that_has_none(load):
    saved = torchvision.models.mnasnet0_5()
    loaded = load(dict(saved.state_dict()), torchvision.models.mnasnet0_5())
    assert torch.equal(loaded.classifier[1].weight, saved.classifier[1].weight)


def test_mmengine_keeps_its_ema_weights_in_state_dict(load, caplog):
    ema, raw = small(seed=1), small(seed=2)
    swapped = {"steps": torch.tensor(9)} | {f"module.{key}": value for key, value in raw.state_dict().items()}
    content = {"meta": {"epoch": 1}, "state_dict": ema.state_dict(), "ema_state_dict": swapped}
    torch.testing.assert_close(load(content, small(), ema=True)(X), ema(X))
    torch.testing.assert_close(load(content, small())(X), ema(X))
    assert "Took the raw" not in caplog.text
    torch.testing.assert_close(load(content, small(), checkpoint_key="ema_state_dict")(X), raw(X))


def old_swin():
    def make():
        return timm.create_model("swin_tiny_patch4_window7_224", embed_dim=12, depths=(1, 1, 1, 1), num_classes=3)

    def old(key):
        key = re.sub(r"layers\.(\d)\.downsample", lambda stage: f"layers.{int(stage[1]) - 1}.downsample", key)
        return key.replace("head.fc", "head")

    return make, old


def old_densenet():
    def make():
        return torchvision.models.DenseNet(4, (2, 2), 8, num_classes=3)

    return make, lambda key: re.sub(r"(layer\d\.\D+)(\d)\.", r"\1.\2.", key)


@pytest.mark.parametrize("prefix", ["", "module."])
@pytest.mark.parametrize("family", [old_swin, old_densenet])
def test_the_keys_of_an_older_library_are_converted(load, family, prefix):
    make, old = family()
    state = make().state_dict()
    assert [*map(old, state)] != [*state]
    loaded = load({"model": {prefix + old(key): value for key, value in state.items()}}, make())
    torch.testing.assert_close(loaded.state_dict(), state)


def test_versions_enums_and_namedtuples_need_no_flag(load):
    content = {
        "torch": torch.__version__,
        "resize": torchvision.transforms.InterpolationMode.BICUBIC,
        "best": Best(3, small().state_dict()),
    }
    torch.testing.assert_close(load(content, small(seed=1))(X), small()(X))


@pytest.mark.parametrize("losses", [collections.deque([0.5]), collections.deque([0.5, torch.tensor(0.4)], maxlen=20)])
def test_a_deque_needs_no_flag(load, losses):
    content = {"model": small().state_dict(), "losses": losses}
    torch.testing.assert_close(load(content, small(seed=1))(X), small()(X))


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
def test_a_compressed_checkpoint_loads(load, tmp_path, compress):
    torch.save(small().state_dict(), whole := io.BytesIO())
    (tmp_path / "a.pth.gz").write_bytes(data := compress(whole.getvalue()))
    torch.testing.assert_close(load(None, small(seed=1), "a.pth.gz")(X), small()(X))
    (tmp_path / "a.pth.gz").write_bytes(data[:-50])
    with pytest.raises(ModelError, match="not a whole archive or compressed file"):
        load(None, small(), "a.pth.gz")


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_shards_load_through_their_index(load, tmp_path, save):
    weight_map = {key: f"part{key[0]}" for key in small().state_dict()}
    for shard in set(weight_map.values()):
        save({key: value for key, value in small().state_dict().items() if weight_map[key] == shard}, tmp_path / shard)
    (tmp_path / "index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2))
    torch.testing.assert_close(load(None, small(seed=1), "index.json")(X), small()(X))
    (tmp_path / "index.json").write_text(json.dumps({"weight_map": {"a": "../part0"}}))
    with pytest.raises(ModelError, match="does not lie beside it"):
        load(None, small(), "index.json")


def write_old_tar(path, vector):
    """The format of torch 0.1: a tar of four members, here with one float vector."""

    def pickled(*values):
        return b"".join(pickle.dumps(value, 2) for value in values)

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return "2" if value is vector else None

    Pickler(top := io.BytesIO(), 2).dump({"w": vector})
    length = struct.pack("<q", len(vector))
    members = {
        "sys_info": pickled({}),
        "pickle": top.getvalue(),
        "tensors": pickled(1, (2, 1, torch.FloatTensor)) + struct.pack("<ii", 1, 0) + length + struct.pack("<qq", 1, 0),
        "storages": pickled(1, (1, "cpu", torch.FloatStorage)) + length + vector.numpy().tobytes() + pickled([]),
    }
    with tarfile.open(path, "w") as tar:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(data), 1.5  # a fraction makes it write PAX headers, as torch did
            tar.addfile(info, io.BytesIO(data))


def test_torchs_old_tar_format_loads_with_the_flag(tmp_path):
    write_old_tar(tmp_path / "old.pth", torch.arange(3.0))
    with pytest.raises(ModelError, match="pass `allow_pickle=True`"):
        read_checkpoint(str(tmp_path / "old.pth"))
    assert read_checkpoint(str(tmp_path / "old.pth"), allow_pickle=True).tensors["w"].tolist() == [0, 1, 2]

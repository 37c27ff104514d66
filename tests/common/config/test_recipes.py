import numpy as np
import pytest
import torch

from deploykit import UsageError
from deploykit.common.config.fields import recipe_fields as fields_by_key
from deploykit.common.config.recipes import build_recipe, shipped_recipes
from deploykit.common.config.schema import Recipe
from deploykit.common.config.traits import SECRET, HoldsPath, Trait
from deploykit.compiler.sources.loading import load_model
from deploykit.compiler.sources.settings import resolve_input
from deploykit.runtime.media.resize import Picture, fit
from docs import recipe_fields
from tests.support import TinyResNet, need, network_of, photo


@pytest.fixture
def write(tmp_path):
    def run(text, name="recipe.yaml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return run


@pytest.mark.parametrize("name", shipped_recipes())
def test_every_shipped_recipe_is_valid_and_so_is_its_copy(cli, name):
    assert name in cli("recipes").out
    first_line = shipped_recipes()[name].read_text().splitlines()[0]
    assert f"--recipe {name}" in first_line or f"train {name}" in first_line
    assert cli("recipes", "copy", name, "mine.yaml").status == cli("recipes", "validate", "mine.yaml").status == 0
    assert build_recipe("mine.yaml") == build_recipe(name)
    assert cli("recipes", "copy", name, "mine.yaml").status == 2


def test_the_manuals_table_of_fields_is_current():
    assert recipe_fields.PAGE.read_text() == recipe_fields.page(), "run python docs/recipe_fields.py"


def test_a_recipe_yields_to_flags_and_flags_to_set(write):
    path = write("quant: fp16\nmax_batch: 2\nseed: 1\ntrain: {steps: 5, batch_size: 3}")
    recipe = build_recipe(path, {"quant": "ptq", "max_batch": 4, "seed": None}, ["max_batch=8", "train.steps=6"])
    assert (recipe.seed, recipe.quant, recipe.max_batch) == (1, "ptq", 8)
    assert (recipe.train.steps, recipe.train.batch_size) == (6, 3)


def test_includes_merge_and_paths_are_relative_to_the_file_that_holds_them(write, tmp_path):
    write("steps: 7\nbatch_size: 2", "parts/train.yaml")
    write("data: photos\nmodel: net.py:build\ncheckpoint: [a.pth]\ntrain: !include train.yaml", "parts/base.yaml")
    recipe = build_recipe(write("val: val.txt\ntrain: {batch_size: 4}\n<<: !include parts/base.yaml"))
    assert (recipe.data, recipe.val) == (tmp_path / "parts/photos", tmp_path / "val.txt")
    assert (recipe.model, recipe.checkpoint) == (f"{tmp_path}/parts/net.py:build", (f"{tmp_path}/parts/a.pth",))
    assert (recipe.train.steps, recipe.train.batch_size) == (7, 4)


def test_only_a_path_starts_from_its_file(write, tmp_path):
    recipe = build_recipe(
        write("""
model: resnet18
transform: net.py:val
checkpoint: https://host/a.pth
labels: [a, b]
data: cifar10:train
calib: resnet50.a1_in1k
out: bundle
model_args: {data: photos}
train:
  mix: [{data: more, ratio: 0.5}]
  teacher: {checkpoint: big.pth, labels: [no, b], calib: images, train: {teacher: cifar10-resnet20}}
""")
    )
    assert (recipe.transform, recipe.train.mix[0].data) == (f"{tmp_path}/net.py:val", tmp_path / "more")
    assert (recipe.model, recipe.checkpoint, recipe.labels) == ("resnet18", ("https://host/a.pth",), ("a", "b"))
    assert [*map(str, (recipe.data, recipe.calib, recipe.out))] == ["cifar10:train", "resnet50.a1_in1k", "bundle"]
    assert recipe.model_args == {"data": "photos"}
    assert recipe.train.teacher == {
        "checkpoint": f"{tmp_path}/big.pth",
        "labels": ["no", "b"],
        "calib": f"{tmp_path}/images",
        "train": {"teacher": "cifar10-resnet20"},
    }


TRAITS = {
    Trait.INHERITED: "model model_args num_classes layout clip_axes score task head box_format box_layout "
    "background nms agnostic_nms tile tile_overlap",
    Trait.QUANTIZER: "quant target bits weight_bits activation_bits keep_ends layer_bits keep_float",
    Trait.FILTER: "checkpoint_key ema rename ignore drop_mismatched",
    Trait.FIXED_BY_QAT: "model model_args head calib",
    Trait.FREE_ON_RESUME: "description device out allow_pickle threshold strict baseline gate train.workers train.out",
    Trait.PIXELS: "transform_ops input_size resize resize_to letterbox pad_at pad_colour interpolation antialias "
    "size_rounding channel_order mean std",
    Trait.RESIZE: "resize resize_to letterbox",
    SECRET: "checkpoint model model_args transform description student train.teacher",
    HoldsPath: "checkpoint model labels transform data val baseline student calib train.teacher train.mix.data",
}


@pytest.mark.parametrize("trait", [*Trait, SECRET, HoldsPath], ids=[*(each.name for each in Trait), "secret", "path"])
def test_the_schema_says_which_settings_have_a_trait(trait):
    fields = fields_by_key().items()
    having = {key for key, field in fields if trait in field.metadata or trait in map(type, field.metadata)}
    assert having == set(TRAITS[trait].split())


@pytest.mark.parametrize("mode", ["python", "json"])
def test_a_dump_loses_its_secrets_and_nothing_else(mode):
    private = {"checkpoint": "https://bob:SECRET@host/a.pth?key=SECRET", "model_args": {"token": "SECRET", "width": 2}}
    recipe = Recipe(**private, train={"teacher": private}, layer_bits={"token": 4})
    dump = recipe.model_dump(mode=mode)
    assert recipe.model_args["token"] == "SECRET"
    assert "SECRET" not in repr(dump)
    assert (dump["checkpoint"], dump["model_args"]) == (["https://host/a.pth"], {"width": 2})
    assert dump["layer_bits"] == {"token": 4}


def test_labels_are_read_as_written(write):
    assert build_recipe(write("labels: [no, yes, 007, null]")).labels == ("no", "yes", "007", "null")


def test_choices_are_read_in_any_case_at_any_depth(write):
    written = "quant: PTQ\ntask: Binary\ndevice: CPU\ntrain: {optimizer: SGD, augment: [{flip: {axes: Both}}]}"
    assert build_recipe(write(written)) == build_recipe(write(written.lower()))
    recipe = build_recipe(flags={"quant": "None", "model_args": {"task": "Binary"}}, settings=["channel_order=BGR"])
    assert (recipe.quant, recipe.channel_order, recipe.model_args) == ("none", "bgr", {"task": "Binary"})


def test_a_key_without_a_value_has_its_default(write):
    assert build_recipe(write("description:\nquant:\nmodel_args:\ngate:\ntrain:\n  batch_size:\n")) == build_recipe()
    with pytest.raises(UsageError, match="unknown key 'descripton'"):
        build_recipe(write("descripton:"))


def test_texts_and_paths_are_read_as_written(write, tmp_path):
    recipe = build_recipe(write("description: 1.10\ndata: 2024\ntrain: {only_class: no}"), settings=["out=007"])
    assert (recipe.description, recipe.train.only_class) == ("1.10", "no")
    assert (recipe.data, recipe.out.name) == (tmp_path / "2024", "007")


def test_exponents_and_fractions_are_numbers(write):
    recipe = build_recipe(write("train: {lr: 1e-4}\nstd: [1.0/255, 1/2, '1./4.']\nmodel_args: {a: 1e-4, b: 1.0/255}"))
    assert (recipe.train.lr, recipe.std) == (0.0001, (1 / 255, 0.5, 0.25))
    assert recipe.model_args == {"a": 0.0001, "b": 1 / 255}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("quant: ptq\ncheckpont: a.pth", r"recipe.yaml, line 2: unknown key 'checkpont' \(did you mean 'checkpoint'"),
        ("train: !include inner.yaml", r"inner.yaml, line 2: unknown key 'train.stepz' \(did you mean 'train.steps'"),
        ("lr: 0.1", "did you mean 'train.lr'"),
        ("\nquant: int8", "line 2: quant cannot be 'int8'"),
        ("resize: [1, 0]", "line 1: resize cannot be 0"),
        ("quant: ptq\nquant: none", "line 2: the key 'quant' is given twice"),
        ("<<: !include loop.yaml", r"cycle: .*recipe.yaml -> .*loop.yaml -> .*recipe.yaml"),
        ("train: !include gone.yaml", "line 1: !include needs the path of a file"),
        ("train: {lr: 2**-3}", "train.lr cannot be"),
        ("train: {lr: 1/0}", "train.lr cannot be"),
        ("seed: !!python/object/apply:os.getpid []", "line 1: this is not valid YAML"),
        ("mean: [123.7, 116.3, 103.5]", "divide by 255"),
        ("allow_pickle: true", "a file cannot grant allow_pickle"),
        ("version: 2", "reads recipes of version 1"),
        ("- a list", "is not a recipe"),
        ("transform_ops:\n- ResizeImag: {size: 8}", "line 2: .*did you mean 'transform_ops.ResizeImage'"),
        ("transform_ops:\n- ResizeImage: {size: 8, interpolation: bicubic}", "only bilinear can be reproduced"),
        ("transform_ops:\n- CropImage: {size: 8}\n- ResizeImage: {size: 8}", "in that order"),
    ],
)
def test_a_mistake_is_refused_with_its_place(write, text, message):
    write("lr: 0.1\nstepz: 3", "inner.yaml")
    write("<<: !include recipe.yaml", "loop.yaml")
    with pytest.raises(UsageError, match=message):
        build_recipe(write(text))


@pytest.mark.parametrize(
    ("resize", "size", "to_rgb", "scale"),
    [("resize_short: 256", (384, 256), True, "1.0/255.0"), ("size: [300, 231]", (300, 231), False, "1/128")],
)
def test_transform_ops_give_what_opencv_gives(write, resize, size, to_rgb, scale):
    need("cv2", "dev")
    import cv2

    recipe = build_recipe(
        write(f"""
transform_ops:
- DecodeImage: {{to_rgb: {to_rgb}, channel_first: False}}
- ResizeImage: {{{resize}}}
- CropImage: {{size: [224, 200]}}
- RandFlipImage: {{flip_code: 1}}
- NormalizeImage: {{scale: {scale}, mean: [0.1, 0.5, 0.9], std: [0.2, 0.3, 0.4], order: ''}}
- ToCHWImage:
""")
    )
    image = cv2.resize(cv2.imread(photo().filename)[..., :: -1 if to_rgb else 1], size, interpolation=cv2.INTER_LINEAR)
    left, top = (size[0] - 224) // 2, (size[1] - 200) // 2
    factor = 1 / 255 if to_rgb else 1 / 128
    expected = (image[top : top + 200, left : left + 224] * factor - [0.1, 0.5, 0.9]) / [0.2, 0.3, 0.4]

    spec, steps = resolve_input(recipe, load_model(recipe, TinyResNet()))
    pixels = fit(Picture.of(np.asarray(photo())), steps, spec)[None]
    in_graph = network_of(torch.nn.Flatten(), spec, steps)(torch.tensor(pixels)).view(1, 3, 200, 224).numpy()
    for ours in (steps.normalise(pixels), in_graph):
        assert np.abs((ours[0].transpose(1, 2, 0) - expected) * [0.2, 0.3, 0.4] / factor).max() < 1.5


def test_transform_ops_without_a_crop_take_the_input_size_that_they_ask_for(write):
    path = write("transform_ops:\n- ResizeImage: {resize_short: 40}\n- NormalizeImage:")
    model = load_model(build_recipe(path), TinyResNet())
    with pytest.raises(UsageError, match=r"give `input_size=\(H, W\)`"):
        resolve_input(build_recipe(path), model)
    spec, steps = resolve_input(build_recipe(path, {"input_size": 32}), model)
    assert (spec.height, spec.width) == (32, 32)
    assert steps.resize == (40, 40)


def test_null_clears_a_recipes_filters(write):
    recipe = build_recipe(write("rename: [a=b]\nignore: [c]"), settings=["rename=null", "ignore=null"])
    assert recipe.rename == ()
    assert recipe.ignore == ()


ALIASES = "a0: &a0 [x, x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 10))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ALIASES, "holds over 100,000 values"),
        ("model_args: " + "[" * 5000 + "]" * 5000, "nested more than 32 levels"),
        ("seed: " + "9" * 5000, "cannot be read"),
        ("seed: !!bool maybe", "cannot be read"),
        ("seed: 2024-13-45", "seed cannot be '2024-13-45'"),
        ("quant: " + "x" * 200_000, "quant cannot be"),
        ("description: " + "x" * 2_000_000, "over the limit of 1 MB"),
    ],
    ids=range(7),
)
def test_a_recipe_that_would_cost_without_bound_gets_one_short_sentence(write, text, message):
    with pytest.raises(UsageError, match=message) as refusal:
        build_recipe(write(text))
    assert len(str(refusal.value)) < 600


def test_a_setting_and_includes_have_the_same_bounds_and_a_date_is_text(write):
    with pytest.raises(UsageError, match="holds over 100,000 values"):
        build_recipe(settings=["model_args=" + ALIASES])
    for level in range(9):
        write(f"[{f'!include {level + 1}.yaml, ' * 9}]" if level < 8 else "1", f"{level}.yaml")
    with pytest.raises(UsageError, match="holds over 100,000 values"):
        build_recipe(write("labels: !include 0.yaml"))
    assert build_recipe(write("description: 2024-13-45"), settings=["out=2024-01-31"]).out.name == "2024-01-31"

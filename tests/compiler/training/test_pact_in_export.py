import copy

import numpy as np
import onnx
import pytest
import torch

import deploykit
from deploykit.common.bundle.reader import Bundle
from deploykit.common.config.recipes import build_recipe
from deploykit.common.config.schema import Recipe
from deploykit.common.config.training import TrainingSettings
from deploykit.compiler.export.inputs import open_inputs
from deploykit.compiler.meaning.prepared import prepare_model
from deploykit.compiler.planning.plan import Given, plan_export, width_rules
from deploykit.compiler.training.features import FeatureDistillation
from deploykit.compiler.training.in_export import PactRun
from deploykit.compiler.training.optimizers import make_optimizers
from tests.support import calibrated, leaves, tiny_model


@pytest.fixture(scope="module")
def calibrated_start():
    return calibrated(tiny_model())


@pytest.fixture
def student(calibrated_start):
    return copy.deepcopy(calibrated_start)


def pact(student, data=None, **train):
    flags = {"quant": "pact", "data": data, "device": "cpu", "calibration": {"held_out": 8}, "train": train}
    plan = plan_export(build_recipe(flags=flags), Given(tiny_model()))
    model = prepare_model(plan)
    run = PactRun(plan, model, open_inputs(plan, model).fitting, torch.device("cpu"))
    return run.train(student, table=None).best_step > 0


@pytest.mark.parametrize("with_data", [False, True])
def test_pact_reopens_a_tight_threshold_and_tunes_weights_only_on_real_data(student, photos, with_data):
    quantizer, weight = student.quantizers[2], student.layers[0].weight.clone()
    quantizer.set_thresholds(0, tight := quantizer.high.item() / 5)
    assert pact(student, photos if with_data else None, steps=20, threshold_lr=0.15, lr=1e-5)
    assert quantizer.high > 1.5 * tight
    assert torch.equal(student.layers[0].weight, weight) != with_data


def test_the_penalty_pulls_thresholds_down(student, calibrated_start):
    optimizer = make_optimizers(student, TrainingSettings(lr=0, threshold_decay=0.5))[1]
    quantizer = student.quantizers[2]
    quantizer.high.grad = torch.zeros(())
    optimizer.step()
    # With no other gradient, Adam's first moment is a tenth of the penalty's: decay * threshold.
    assert optimizer.state[quantizer.high]["exp_avg"] == pytest.approx(
        0.05 * calibrated_start.quantizers[2].high.item()
    )
    assert quantizer.high < calibrated_start.quantizers[2].high


def test_training_that_harms_is_undone(student, calibrated_start, photos):
    assert not pact(student, photos, steps=3, lr=0.3)
    torch.testing.assert_close(student.state_dict(), calibrated_start.state_dict(), atol=0, rtol=0)


def test_widths_follow_the_recipe_then_the_ends_then_the_patterns():
    names = ["stem", "a.1", "a.2", "b.1", "fc"]
    recipe = Recipe(bits=4, weight_bits=3, layer_bits={r"^a\.": 6, "a.2|fc": {"weights": 2}})
    assert list(width_rules(recipe).widths_of(names).values()) == [(8, 8), (6, 6), (2, 6), (3, 4), (2, 8)]
    assert set(width_rules(Recipe(bits=2, keep_ends=False)).widths_of(names).values()) == {(2, 2)}
    with pytest.raises(deploykit.UsageError, match="'conv' matches no layer"):
        width_rules(Recipe(layer_bits={"conv": 4})).widths_of(names)


@pytest.mark.parametrize("bits", [2, 4, 7])
def test_few_bits_are_carried_exactly_in_int8_graphs(tmp_path, photos, bits):
    settings = {"train.steps": 3, "train.live_norm": True, "gate.agreement": 0}
    out = deploykit.export(tiny_model(), quant="pact", bits=bits, data=photos, set=settings, out=tmp_path / "bundle")
    manifest = Bundle.open(out).manifest
    assert set(manifest.quantization.bits.values()) == {(bits, bits)}
    for name in ("cpu.onnx", "gpu.onnx"):
        tensors = {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(out / name).graph.initializer}
        for layer in manifest.quantization.bits:
            assert max(len(np.unique(channel)) for channel in tensors[f"{layer}/weight/codes"]) <= 2**bits
        assert len(np.unique(tensors["stem.0/weight/codes"])) > 64
        tops = [(key.removesuffix("highest"), top) for key, top in tensors.items() if key.endswith("/highest")]
        assert {round(float(top) / float(tensors[f"{key}scale"])) for key, top in tops} == {2**bits - 1}
    # OpenVINO skips the rounding before a residual add, so only ONNX Runtime follows the simulation to the bit.
    (check,) = [check for check in manifest.checks if "cpu graph (int8) on onnxruntime" in check.stage]
    assert check.error < 0.02


def test_the_feature_loss_is_the_relative_error_and_reaches_only_the_layers_before(student):
    teacher, x = copy.deepcopy(student), torch.tensor(leaves(4))
    with torch.no_grad():
        student.layers[0].norm.weight *= 1.5
        student.layers[0].norm.bias *= 1.5
    features = FeatureDistillation(student, teacher, r"^stem\.2:relu$")
    with features.recording():
        student(x), teacher(x)
    (loss := features.loss()).backward()
    assert loss.item() == pytest.approx(0.5**2)
    assert [layer.weight.grad is not None for layer in student.layers] == [True] + [False] * 6
    with pytest.raises(deploykit.UsageError, match="matches no activation; the last ones are"):
        FeatureDistillation(student, teacher, "nothing")


def test_a_run_of_the_usual_length_ends_early_unless_it_beats_its_start(student, calibrated_start, photos, caplog):
    caplog.set_level("INFO")
    assert not pact(student, photos, lr=0.3)
    assert "has not beaten the calibrated start after 8 steps" in caplog.text
    assert "step 32/32" not in caplog.text
    torch.testing.assert_close(student.state_dict(), calibrated_start.state_dict(), atol=0, rtol=0)

    student.quantizers[2].set_thresholds(0, student.quantizers[2].high.item() / 5)
    assert pact(student, photos, threshold_lr=0.15)
    assert "There is a loss to recover, so PACT trains for 120 steps" in caplog.text


def test_few_bits_alone_choose_their_settings_and_leave_the_users_own():
    plan = plan_export(build_recipe(flags={"bits": 3}, settings={"train.threshold_decay": 0.2}))
    train = plan.recipe.train
    chosen = (plan.recipe.quant, train.live_norm, train.features, train.threshold_decay)
    assert chosen == ("pact", True, "auto", 0.2)
    assert (plan.gate.kept, plan.gate.repair) == (0.97, False)


def test_a_length_that_the_user_set_is_trained_in_full(student, photos, caplog):
    caplog.set_level("INFO")
    assert not pact(student, photos, steps=8, lr=0.3)
    assert "step 8/8" in caplog.text

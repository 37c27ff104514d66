"""Binary, multi-label and embedding models, from the export to each command that uses the bundle."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn import metrics as sklearn
from torch import nn

import deploykit
from deploykit import GateError, Predictor, UsageError
from deploykit.common.bundle.reader import Bundle
from tests.server import serving
from tests.support import PREPROCESSING, QUICK, leaves, need, tiny_model, write_video

COUNT = 300
AS_THEY_ARE = {"resize": 32, "device": "cpu"}


@torch.no_grad()
def outputs_of(model):
    return model(torch.tensor(PREPROCESSING.normalise(leaves(COUNT)))).numpy()


def one_logit():
    """It calls one input in five positive, and takes the names of its classes from the data."""
    model = tiny_model(classes=1)
    model.pretrained_cfg["label_names"] = None
    model.fc.bias.data -= np.quantile(outputs_of(model), 0.8)
    return model


def headless():
    model = tiny_model()
    model.fc = nn.Identity()
    return model


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """The same files, in `good/` and `defect/` and in a list of tags. The labels are the models' own, with noise."""
    root, random = tmp_path_factory.mktemp("tasks"), np.random.default_rng(0)
    logits = outputs_of(one_logit())[:, 0]
    is_defect = logits + random.normal(0, logits.std() / 4, COUNT) > 0
    tags = outputs_of(tiny_model(classes=3)) > 0
    lines = ["path,tags"]
    for number, pixels in enumerate(leaves(COUNT)):
        name = f"parts/{'defect' if is_defect[number] else 'good'}/{number:03}.png"
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / name)
        lines.append(f"{name},{'|'.join(np.array(list('xyz'))[tags[number]])}")
    (root / "tags.csv").write_text("\n".join(lines))
    return root


@pytest.fixture(scope="module")
def files(data):
    return sorted(data.glob("parts/*/*"), key=lambda file: file.name)


@pytest.fixture(scope="module")
def binary_bundle(data):
    def true_auc(labels, scores):
        return sklearn.roc_auc_score(labels, scores)

    flags = {"quant": "pact", "val": data / "parts", "set": QUICK, "metric": true_auc}
    return deploykit.export(one_logit(), **AS_THEY_ARE, **flags, out=data / "binary")


@pytest.fixture(scope="module")
def embedding_bundle(data):
    return deploykit.export(
        headless(), **AS_THEY_ARE, quant="pact", val=data / "parts", set=QUICK, out=data / "vectors"
    )


def test_one_logit_gives_pytorchs_scores_and_scikit_learns_metrics(cli, binary_bundle, data, files):
    expected = torch.tensor(outputs_of(one_logit())[:, 0]).sigmoid().numpy()
    with Predictor(binary_bundle, precision="float32") as predictor:
        assert predictor.labels == ("good", "defect")  # not the sorted order
        results = list(predictor.predict_many(files))
    scores = [next(each.score for each in result.predictions if each.index == 1) for result in results]
    assert scores == pytest.approx(expected, abs=1e-4)

    truth = [file.parent.name == "defect" for file in files]
    run = cli("eval", data / "parts", "-b", binary_bundle, "--precision", "float32", "--json")
    assert json.loads(run.out)["metrics"] == pytest.approx(
        {
            "auc": sklearn.roc_auc_score(truth, expected),
            "precision": sklearn.precision_score(truth, expected >= 0.5),
            "recall": sklearn.recall_score(truth, expected >= 0.5),
            "f1": sklearn.f1_score(truth, expected >= 0.5),
        }
    )


def test_the_gate_judges_the_tasks_metrics_and_the_users_own(binary_bundle):
    accuracy = Bundle.open(binary_bundle).manifest.accuracy
    assert [gate.measure for gate in accuracy.gates[:4]] == [
        "AUC kept",
        "recall kept",
        "specificity kept",
        "true_auc kept",
    ]
    assert accuracy.metrics["true_auc"] == pytest.approx(accuracy.metrics["auc"], abs=1e-3)


def test_the_report_puts_the_sign_off_above_the_quantizers_details(binary_bundle):
    page = (binary_bundle / "report.html").read_text()
    parts = ["Undecided.", "300 inputs of <b><bdi>parts", "By class", "answer changed", "Sensitivity by layer"]
    places = [page.index(part) for part in parts]
    assert places == sorted(places)


def test_a_ruined_binary_model_fails_the_gate(data, tmp_path):
    flags = {"quant": "ptq", "bits": 2, "val": data / "parts", "set": QUICK}
    with pytest.raises(GateError, match=r"The accuracy gate failed: the engine keeps .* of float (AUC|recall|spec)"):
        deploykit.export(one_logit(), **AS_THEY_ARE, **flags, out=tmp_path / "b")
    assert not (tmp_path / "b").exists()


def test_a_picked_threshold_is_stored_and_predict_can_override_it(cli, binary_bundle, data, files):
    shutil.copytree(binary_bundle, "bundle")
    picked = json.loads(cli("eval", data / "parts", "--min-recall", 1, "--save", "--json").out)
    assert picked["metrics"]["recall"] == 1
    assert Bundle.open("bundle").manifest.meaning.threshold == picked["threshold"] < 0.5

    def decided(*flags):
        lines = cli("predict", data / "parts/defect", "--format", "jsonl", *flags).out.splitlines()
        return {json.loads(line)["predictions"][0]["label"] for line in lines}

    assert decided() == {"defect"}
    assert decided("--threshold", 0.5) == {"defect", "good"}
    assert cli("verify").status == 0
    assert "inputs, threshold 0.5," in cli("inspect", "bundle").out  # the stored figures are for the old one


def test_a_softmax_classifier_refuses_a_threshold(float_bundle):
    with pytest.raises(UsageError, match="A threshold is for binary, multilabel"):
        Predictor(float_bundle, threshold=0.3)


def test_strict_fails_a_verdict_that_is_undecided_or_not_measured(cli, binary_bundle, data, tmp_path):
    assert cli("verify", "-b", binary_bundle).status == 0
    run = cli("verify", "-b", binary_bundle, "--strict")
    assert run.status == 3
    assert "it is undecided" in run.err
    with pytest.raises(GateError, match="no data to measure it on"):
        deploykit.export(one_logit(), task="binary", quant="ptq", strict=True, out=tmp_path / "b")


def test_a_model_that_is_worse_than_the_baseline_fails(cli, binary_bundle, embedding_bundle, data, tmp_path):
    flags = AS_THEY_ARE | {"val": data / "parts", "labels": ["good", "defect"], "out": tmp_path / "b"}
    with pytest.raises(GateError, match="of the baseline's"):
        deploykit.export(tiny_model(seed=1, classes=1), baseline=binary_bundle, **flags)
    assert cli("verify", data / "parts", "-b", binary_bundle, "--baseline", binary_bundle).status == 0
    with pytest.raises(UsageError, match="The baseline's task is embedding"):
        deploykit.export(one_logit(), baseline=embedding_bundle, **flags)


def test_tags_are_gated_on_map_and_listed_from_the_threshold(cli, data, files, tmp_path):
    model = tiny_model(classes=3)
    flags = {"task": "multilabel", "labels": list("xyz"), "quant": "pact", "val": data / "tags.csv", "set": QUICK}
    bundle = deploykit.export(model, **AS_THEY_ARE, **flags, out=tmp_path / "b")
    accuracy = Bundle.open(bundle).manifest.accuracy
    assert accuracy.float_metrics == {"map": 1, "f1": 1}
    assert accuracy.gate.measure == "mAP kept"
    assert accuracy.gate.value > 0.99

    with Predictor(bundle, precision="float32", threshold=0.5) as predictor:
        found = [sorted(each.index for each in result.predictions) for result in predictor.predict_many(files)]
    assert found == [np.flatnonzero(row > 0).tolist() for row in outputs_of(model)]


def test_vectors_are_pytorchs_in_lines_and_in_an_array(cli, embedding_bundle, files, tmp_path):
    expected = outputs_of(headless())[:3]
    (tmp_path / "bad.jpg").write_bytes(b"no photo")
    inputs = [*files[:3], "bad.jpg", write_video(tmp_path / "clip.mp4")]
    flags = ["-b", embedding_bundle, "--precision", "float32"]
    lines = [json.loads(line) for line in cli("predict", *inputs, *flags, "--format", "jsonl").out.splitlines()]
    np.testing.assert_allclose([line["embedding"] for line in lines[:3]], expected, atol=1e-4)

    assert cli("predict", *inputs, *flags, "--output", "all.npy").status == 1
    array = np.load("all.npy")
    np.testing.assert_allclose(array[:3], expected, atol=1e-4)
    assert np.isnan(array[3]).all()
    np.testing.assert_allclose(array[4], lines[4]["embedding"], atol=1e-5)
    assert "exists and is left alone" in cli("predict", *inputs, *flags, "--output", "all.npy").err


def test_embeddings_are_gated_on_recall_and_on_the_cosine(embedding_bundle):
    recall, cosine, *_ = Bundle.open(embedding_bundle).manifest.accuracy.gates
    assert recall.measure == "recall@1 kept"
    assert cosine.measure == "cosine"
    assert cosine.verdict == "pass"


def test_the_server_gives_what_predict_gives(binary_bundle, embedding_bundle, files):
    for bundle, key in ((binary_bundle, "predictions"), (embedding_bundle, "embedding")):
        with serving(bundle) as server, Predictor(bundle, device="cpu") as predictor:
            answer = server.request("/predict", files[0].read_bytes()).json
            assert answer[key] == predictor.predict(files[0]).to_dict()[key]


def test_tritons_graph_gives_the_tasks_scores(cli, binary_bundle, embedding_bundle, tmp_path):
    need("nvidia.dali", "dali")
    from deploykit.common.host.libraries import import_onnxruntime

    for name, bundle in (("binary", binary_bundle), ("vectors", embedding_bundle)):
        assert cli("triton", "-b", bundle, "--name", name, "--target", "cpu", "-o", name).status == 0
        session = import_onnxruntime().InferenceSession(tmp_path / name / f"{name}_network/1/model.onnx")
        (served,) = session.run([session.get_outputs()[1 if name == "binary" else 0].name], {"pixels": leaves(2)})
        manifest = Bundle.open(bundle).manifest
        with Predictor(bundle, runtime="onnxruntime", precision="int8") as predictor:
            task = manifest.make_task()
            expected = task.for_users_metric(task.answers(predictor.outputs(leaves(2))))
        np.testing.assert_allclose(served.squeeze(), expected, atol=1e-5)

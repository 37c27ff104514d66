"""What tells the owner of a server that something is wrong: drift, the audit, the log and the alert rules."""

import json
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families
from scipy import stats

import deploykit
from deploykit import Predictor
from deploykit.common.bundle.measurements import Profile
from deploykit.common.bundle.reader import Bundle
from deploykit.common.core.classes import Classes
from deploykit.runtime.checks.evaluation import Lead
from deploykit.runtime.inference.cascade import Cascade
from deploykit.runtime.serving import drift
from tests.server import serving
from tests.support import encoded, eventually, leaves, unavailable

RULES = Path(__file__).parents[3] / "examples/alerts.yml"


@pytest.fixture(scope="module")
def measured(int8_bundle, tmp_path_factory):
    bundle = shutil.copytree(int8_bundle, tmp_path_factory.mktemp("measured") / "bundle")
    deploykit.verify(bundle, leaves(200), save=True)
    return bundle


def samples(server):
    families = text_string_to_metric_families(server.request("/metrics").text)
    return [sample for family in families for sample in family.samples if sample.name.startswith("deploykit")]


def values(server, name, label):
    return {sample.labels[label]: sample.value for sample in samples(server) if sample.name == name}


def alerts(before, after, folder):
    """Runs Prometheus on series that go from one scrape to another within 20 minutes, and names the alerts."""
    if not shutil.which("promtool"):
        unavailable("needs promtool on PATH")
    starts, series = {(each.name, str(each.labels)): each.value for each in before}, []
    for each in after:
        labels = ",".join(f"{key}={json.dumps(value)}" for key, value in each.labels.items())
        start = starts.get((each.name, str(each.labels)), 0) if each.name.endswith("_total") else each.value
        series.append(
            {"series": f"{each.name}{{{labels}}}", "values": " ".join(map(str, np.linspace(start, each.value, 21)))}
        )
    names = [rule["alert"] for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]]
    quiet = [{"eval_time": "20m", "alertname": name, "exp_alerts": []} for name in names]
    test = {"rule_files": [str(RULES)], "tests": [{"interval": "1m", "input_series": series, "alert_rule_test": quiet}]}
    (folder / "test.yml").write_text(yaml.safe_dump(test))
    subprocess.run(["promtool", "check", "rules", RULES], check=True, capture_output=True)
    run = subprocess.run(["promtool", "test", "rules", folder / "test.yml"], capture_output=True, text=True)
    firing = {name for name in names if f"alertname: {name}," in run.stdout + run.stderr}
    assert bool(run.returncode) == bool(firing), run.stderr
    return firing


def test_dark_traffic_raises_the_drift_alert_and_ordinary_traffic_none(measured, tmp_path):
    images = leaves(150, start=1000)
    with Predictor(measured, device="cpu") as predictor:
        best = [result.predictions[0] for result in predictor.predict_many(list(images))]
    with serving(measured, "--log-format", "none", "--max-wait-ms", 0) as server:
        start = samples(server)
        for image in images:
            server.request("/predict", encoded(image, "PNG"))
        counted = values(server, "deploykit_class_answers_total", "class")
        assert +Counter(counted) == Counter(each.label for each in best)
        assert values(server, "deploykit_confidence_sum", "model")["model"] == pytest.approx(
            sum(each.score for each in best)
        )
        assert sum(values(server, "deploykit_expected_class_share", "class").values()) == pytest.approx(1)
        ordinary = samples(server)
        for image in images:
            server.request("/predict", encoded(image // 4, "PNG"))
        dark = samples(server)
    assert alerts(start, ordinary, tmp_path) == set()
    assert alerts(start, dark, tmp_path) == {"DeploykitDrift"}


# Plants an int8 engine that goes wrong once it has passed its self-check.
BROKEN = """
from deploykit.runtime.serving.served_model import ServedModel
start = ServedModel.__init__
def broken(model, name, cascade, *others):
    infer = cascade.engine._infer
    cascade.engine._infer = lambda batch: [-infer(batch)[0]]
    start(model, name, cascade, *others)
ServedModel.__init__ = broken
"""


@pytest.mark.parametrize(("prelude", "expected"), [("", set()), (BROKEN, {"DeploykitDiffersFromFloat"})])
def test_the_audit_finds_an_engine_that_has_gone_wrong(measured, tmp_path, prelude, expected):
    with serving(measured, "--audit", 1, "--log-format", "none", prelude=prelude) as server:
        start = samples(server)
        for number, image in enumerate(leaves(30), 1):
            on_disk = bytes(2**20 if number == 1 else 0)
            assert server.request("/predict", encoded(image, "PNG") + on_disk).status == 200
            if number % 10 == 0:
                eventually(
                    lambda sent=number: sum(values(server, "deploykit_audits_total", "outcome").values()) == sent
                )
        assert values(server, "deploykit_audits_total", "outcome")["dropped"] == 0
        assert alerts(start, samples(server), tmp_path) == expected


def test_an_audit_that_hangs_holds_up_no_request(measured, tmp_path):
    hang = (
        "import time; from deploykit.runtime.serving.audit import Audit; Audit._compare = lambda *_: time.sleep(999);"
    )
    with serving(measured, "--audit", 1, "--log-format", "none", prelude=hang) as server:
        start = samples(server)
        assert {server.request("/predict", encoded(image, "PNG")).status for image in leaves(45)} == {200}
        assert values(server, "deploykit_audits_total", "outcome")["dropped"] in (45 - 16, 45 - 17)
        assert alerts(start, samples(server), tmp_path) == {"DeploykitAuditStarved"}


def test_the_rules_for_failures_fire_on_the_servers_own_series(measured, tmp_path):
    with serving(measured, "--log-format", "none") as server:
        server.request("/predict", b"words")
        failing = [
            each._replace(labels=each.labels | {"status": "500"}) if "status" in each.labels else each
            for each in samples(server)
        ]
    failing = [each._replace(value=1000) if each.name.endswith("_total") else each for each in failing]
    assert alerts([], failing, tmp_path) == {
        "DeploykitUnreadableInputs",
        "DeploykitFailingRequests",
        "DeploykitLoadFailed",
    }


def test_the_log_holds_the_answers_on_request(measured, photos):
    with serving(measured, "--log-format", "json", "--log-answers") as server:
        answer = server.request("/predict?topk=3", (photos / "00.jpg").read_bytes(), {"X-Request-ID": "mine"}).json
        assert json.loads(server.logged("mine"))["answers"] == [answer]


def test_the_audit_refuses_a_bundle_without_float(int8_bundle, cli):
    deploykit.pack(int8_bundle, out="packed", precision="int8")
    run = cli("serve", "-b", "packed", "--audit", 0.01, "--port", 0)
    assert (run.status, "serve the whole bundle" in run.err) == (2, True)


def watch_of_many_classes(bundle, random):
    """Makes a watch for 1,000 classes, whose profile is a sample of 300."""
    opened, scores = Bundle.open(bundle), random.random(300)
    profile = Profile(
        classes=Counter(random.integers(1000, size=300).tolist()),
        confidence=[(edge, (scores <= edge).sum()) for edge in np.quantile(scores, np.arange(1, 10) / 10)],
        handed_on=300,
    )
    changes = {"classes": Classes(labels=tuple(map(str, range(1000))))}
    changes["accuracy"] = opened.manifest.accuracy.model_copy(update={"profile": profile})
    manifest = opened.manifest.model_copy(update=changes)
    return drift.DriftWatch(Cascade(manifest, manifest.make_task(), (None,), ""))


def test_ten_thousand_like_answers_raise_no_alarm_and_the_series_are_bounded(measured):
    random = np.random.default_rng(0)
    for _ in range(5):
        watch, highest = watch_of_many_classes(measured, random), 0
        for index, score in zip(random.integers(1000, size=10_000).tolist(), random.random(10_000), strict=True):
            watch.count(Lead(index, score, "full", 100))
            highest = max(highest, *watch.drift.values(), 0)
        assert 0.1 < highest < 1
    assert len(list(watch.samples())) < 130


def test_the_ratio_is_half_of_the_g_statistic():
    table = [[40, 460], [10, 290]]
    g = stats.chi2_contingency(table, correction=False, lambda_="log-likelihood").statistic
    assert drift._largest_log_ratio([(40, 10), (5, 3)], (500, 300)) == pytest.approx(g / 2)

"""A real Prometheus, with the real rules, scrapes a real server that gets real images."""

import functools
import json
import math
import random
import re
import shutil
import time
from urllib.parse import urlencode

import pytest
import yaml

from convserve.runtime.classifier import BUNDLED_MODEL
from deploy.programs import CHECKOUT, DEPLOY, free_ports, listens, read_yaml, run, running
from kit import Server, multipart, plain, serving, wait_for

RULES = [rule for group in read_yaml("monitoring/rules.yaml")["groups"] for rule in group["rules"]]
ALERTS = {rule["alert"] for rule in RULES if "alert" in rule}
DASHBOARD = json.loads((DEPLOY / "monitoring/dashboard.json").read_text())
MANUAL = CHECKOUT / "docs/monitoring.md"
VARIABLES = {"$namespace": "shop", "$job": "convserve", "$model": ".*", "$__rate_interval": "5m"}


class Prometheus(Server):
    def ask(self, path, **parameters):
        reply = self.get(f"/api/v1/{path}?{urlencode(parameters)}")
        assert reply.status == 200, reply.body
        return reply.json["data"]

    def numbers(self, query):
        """(labels, value) of each series that a graph would show, so with no NaN."""
        found = [(each["metric"], float(each["value"][1])) for each in self.ask("query", query=query)["result"]]
        return [(labels, value) for labels, value in found if math.isfinite(value)]

    def by_model(self, query):
        return {labels["model"]: value for labels, value in self.numbers(query)}

    def catch_up(self):
        """Wait for a scrape that starts after now, and then for every group of rules to have seen it."""
        for series in ("up", "job_status:convserve_requests:rate5m", "model:convserve_images:increase15m", "up"):
            newer = f"timestamp({series}) > {time.time()}"
            wait_for(functools.partial(self.numbers, newer))


@pytest.fixture(scope="module")
def prometheus(real_data, tmp_path_factory):
    """After the bundled model, served under several names, has had the test set and three kinds of other images."""
    folder = tmp_path_factory.mktemp("monitoring")
    (folder / "blank").mkdir()
    for shade in range(0, 256, 2):
        (folder / f"blank/{shade}.png").write_bytes(plain((shade,) * 3))
    traffic = {
        "blank": sorted(folder.glob("blank/*")),
        "test-set": sorted(real_data("cifar10").glob("test/*/*")),
        "flowers": sorted(real_data("flowers").glob("val/*/*")),
        "imagenet": sorted(real_data("imagenet-val").glob("*/*")),
    }
    assert len(traffic["test-set"]) == 10_000
    (folder / "models").mkdir()
    for name in [*traffic, "idle"]:
        shutil.copy(BUNDLED_MODEL, folder / f"models/{name}.onnx")

    # The rules' queries are as shipped. Only the wait before firing is taken out; rules.test.yaml covers that.
    (folder / "rules.yaml").write_text(re.sub(r" +for: .*\n", "", (DEPLOY / "monitoring/rules.yaml").read_text()))
    config = read_yaml("monitoring/prometheus.yaml")
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    with serving(folder / "models") as server:
        target = {"targets": [f"127.0.0.1:{server.port}"], "labels": {"namespace": "shop", "pod": "one"}}
        config["scrape_configs"][0]["static_configs"] = [target]
        (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
        (port,) = free_ports(1)
        options = [
            "--config.file=prometheus.yaml",
            "--storage.tsdb.path=data",
            f"--web.listen-address=127.0.0.1:{port}",
        ]
        with running("prometheus", *options, cwd=folder, log=folder / "log") as process:
            prometheus = Prometheus(process, port)
            process.wait_until(lambda: listens(port) and prometheus.get("/-/ready").status == 200)
            wait_for(lambda: prometheus.numbers("up == 1"))

            (folder / "models/broken.onnx").write_text("not a model")
            assert server.post("/predict", b"not an image").status == 415
            assert server.post("/models/flowers/predict", plain("red")).status == 200
            for name, files in traffic.items():
                random.Random(0).shuffle(files)  # as traffic comes, not a class at a time
                for start in range(0, len(files), 50):
                    form = multipart(*(file.read_bytes() for file in files[start : start + 50]))
                    assert server.post(f"/models/{name}/predict/batch", *form).status == 200
            wait_for(lambda: server.metric("convserve_model_load_failed"))
            prometheus.catch_up()
            yield prometheus


def filled(query, values):
    for name, value in values.items():
        query = query.replace(name, value)
    return query


@pytest.mark.real_data
def test_the_drift_alert_fires_on_other_images_and_never_on_the_test_set(prometheus):
    print(prometheus.by_model("model:convserve_drift:score15m"))
    assert prometheus.by_model("convserve_confidence_count")["test-set"] == 10_000
    assert abs(prometheus.by_model("model:convserve_drift:score15m")["test-set"]) < 0.1
    firing = 'ALERTS{alertname="ConvserveDrift", alertstate="firing"}'
    assert prometheus.by_model(firing.replace("}", ', signal=""}')).keys() >= {"flowers", "imagenet"}
    print(unknown := prometheus.by_model("model:convserve_unknown:share15m"))
    assert (unknown["test-set"] < 0.05, unknown["blank"] > 0.95) == (True, True)
    assert "blank" in prometheus.by_model(firing.replace("}", ', signal="unknown"}'))
    assert "test-set" not in prometheus.by_model(f"max_over_time({firing}[1h])")


@pytest.mark.real_data
def test_a_broken_model_file_is_the_only_other_alarm(prometheus):
    assert prometheus.by_model('ALERTS{alertname="ConvserveModelNotLoaded"}').keys() == {"broken"}
    timed = "ConvserveSlow|ConvserveQueueing"  # a busy test machine may earn these
    assert prometheus.numbers(f'ALERTS{{alertname!~"ConvserveDrift|ConvserveModelNotLoaded|{timed}"}}') == []


@pytest.mark.real_data
def test_every_rule_has_data(prometheus):
    queries = [rule["record"] for rule in RULES if "record" in rule]
    # With `bool`, a comparison keeps its series whether it holds or not.
    queries += [re.sub(r" ([<>]) ", r" \1 bool ", rule["expr"]) for rule in RULES if "alert" in rule]
    assert [query for query in queries if not prometheus.numbers(query)] == []
    assert {rule["health"] for group in prometheus.ask("rules")["groups"] for rule in group["rules"]} == {"ok"}


@pytest.mark.real_data
def test_every_query_of_the_dashboard_has_data_and_the_labels_of_its_legend(prometheus):
    targets = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
    assert len(targets) > 20
    for target in targets:
        found = prometheus.numbers(filled(target["expr"], VARIABLES).removesuffix(" or vector(0)"))
        assert found, target["expr"]
        assert set(re.findall(r"\{\{(\w+)\}\}", target.get("legendFormat", ""))) <= found[0][0].keys()
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", filled(variable["query"], VARIABLES)).groups()
            assert prometheus.ask(f"label/{label}/values", **{"match[]": series})


@pytest.mark.real_data
def test_the_autoscaler_gets_a_queue_wait_for_each_pod(prometheus):
    (rule,) = read_yaml("kubernetes/queue-wait/adapter-values.yaml")["rules"]["custom"]
    assert rule["resources"]["overrides"].keys() <= prometheus.numbers(rule["seriesQuery"])[0][0].keys()
    query = filled(rule["metricsQuery"], {"<<.GroupBy>>": "pod", "<<.LabelMatchers>>": 'namespace="shop",pod=~"one"'})
    ((labels, wait_s),) = prometheus.numbers(query)
    assert labels == {"pod": "one"}
    assert wait_s > 0
    idle = query.replace('stage="queue"', 'stage="queue",model="idle"')
    assert prometheus.numbers(idle) == [({"pod": "one"}, 0)]


@pytest.mark.real_data
def test_the_manual_lists_every_metric(prometheus):
    exposed = {name.removesuffix("_total") for name in prometheus.ask("metadata")}
    listed = {name.removesuffix("_total") for name in re.findall(r"`(convserve_\w+)`", MANUAL.read_text())}
    assert exposed == listed


@pytest.mark.real_data
def test_the_rules_pass_their_unit_tests_and_fit_the_operators_resource():
    run("promtool", "test", "rules", DEPLOY / "monitoring/rules.test.yaml")
    resource = yaml.safe_load(run(DEPLOY / "monitoring/prometheus-rule"))
    assert (resource["kind"], resource["spec"]) == ("PrometheusRule", read_yaml("monitoring/rules.yaml"))


def test_every_alert_is_seen_to_fire_in_a_unit_test_and_is_in_the_manual():
    cases = [
        case for test in read_yaml("monitoring/rules.test.yaml")["tests"] for case in test.get("alert_rule_test", [])
    ]
    assert {case["alertname"] for case in cases if case.get("exp_alerts")} == ALERTS
    assert set(re.findall(r"`(Convserve\w+)`", MANUAL.read_text())) == ALERTS

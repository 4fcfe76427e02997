"""The manifests against the server's own settings. These need no outside program."""

import itertools

import pytest
import yaml

from convserve_service.settings import ENV_PREFIX, Settings
from deploy.programs import DEPLOY, environment, read_yaml

POD = read_yaml("kubernetes/base/deployment.yaml")["spec"]["template"]["spec"]
PODS = {
    "base": POD,
    "gpu": read_yaml("kubernetes/gpu/deployment.yaml")["spec"]["template"]["spec"],
    "kserve": read_yaml("kubernetes/kserve/inference-service.yaml")["spec"]["predictor"],
}


def settings_of(pod):
    variables = environment(pod["containers"][0]).items()
    options = {name.removeprefix(ENV_PREFIX).lower(): value for name, value in variables if ENV_PREFIX in name}
    options.pop("models", None)
    return Settings.checked(**options)


@pytest.mark.parametrize("name", PODS)
def test_every_variable_is_an_option_and_the_budgets_are_left_to_the_memory_limit(name):
    assert not settings_of(PODS[name]).model_fields_set & {"upload_budget_mb", "decode_budget_mb"}
    assert PODS[name]["containers"][0]["resources"]["limits"]["memory"].endswith("Gi")


def test_the_grace_period_outlasts_the_drain():
    settings = settings_of(POD)
    assert POD["terminationGracePeriodSeconds"] > (
        settings.drain_delay_s + settings.body_timeout_s + settings.run_timeout_s
    )


def test_the_training_job_asks_for_the_gpus_that_it_holds():
    _, job = yaml.safe_load_all((DEPLOY / "kubernetes/training/job.yaml").read_text())
    (container,) = job["spec"]["template"]["spec"]["containers"]
    assert "nvidia.com/gpu" in container["resources"]["limits"]
    assert ("--device", "cuda") in itertools.pairwise(container["args"])


def test_kserve_is_told_to_scrape_the_servers_own_port():
    annotations = read_yaml("kubernetes/kserve/inference-service.yaml")["metadata"]["annotations"]
    assert annotations["serving.kserve.io/enable-metric-aggregation"] == "true"
    assert annotations["serving.kserve.io/enable-prometheus-scraping"] == "true"
    assert int(annotations["prometheus.kserve.io/port"]) == settings_of(PODS["kserve"]).port

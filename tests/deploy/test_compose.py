import json
import os
from pathlib import Path

import pytest

from deploy.programs import DEPLOY, read_yaml, run

pytestmark = pytest.mark.real_data


def compose_config(status=0, **variables):
    options = ["--file", DEPLOY / "compose.yaml", "--env-file", os.devnull]
    return run("docker-compose", *options, "config", "--format=json", status=status, env=variables)


@pytest.mark.parametrize("variables", [{}, {"GRAFANA_PASSWORD": ""}])
def test_there_is_no_built_in_password(variables):
    assert "choose a password" in compose_config(status=1, **variables)


def test_the_three_services_find_each_other_and_their_files_and_stay_on_loopback():
    services = json.loads(compose_config(GRAFANA_PASSWORD="chosen"))["services"]
    assert {port["host_ip"] for service in services.values() for port in service["ports"]} == {"127.0.0.1"}
    build = services["convserve"]["build"]
    assert Path(build["context"], build["dockerfile"]).samefile(DEPLOY / "Dockerfile")
    volumes = [volume for service in services.values() for volume in service.get("volumes", [])]
    files = {Path(volume["target"]): Path(volume["source"]) for volume in volumes if volume["type"] == "bind"}
    assert [source for source in files.values() if not source.exists()] == []

    def address(name):
        return f"{name}:{services[name]['ports'][0]['target']}"

    config = files[Path("/etc/prometheus/prometheus.yml")]
    run("promtool", "check", "config", config)
    assert read_yaml(config)["scrape_configs"][0]["static_configs"] == [{"targets": [address("convserve")]}]
    assert all(Path("/etc/prometheus", name) in files for name in read_yaml(config)["rule_files"])

    provisioning, grafana = files[Path("/etc/grafana/provisioning")], services["grafana"]["environment"]
    (source,) = read_yaml(provisioning / "datasources/prometheus.yaml")["datasources"]
    (provider,) = read_yaml(provisioning / "dashboards/convserve.yaml")["providers"]
    dashboard = Path(grafana["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert source["url"] == f"http://{address('prometheus')}"
    assert dashboard in files
    assert dashboard.parent == Path(provider["options"]["path"])
    assert grafana["GF_SECURITY_ADMIN_PASSWORD"] == "chosen"

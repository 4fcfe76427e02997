"""deploy/kubernetes on a real API server with its controllers. There is no kubelet: pods are made, but never start."""

import contextlib
import json
import os
import secrets
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from deploy.programs import DEPLOY, environment, free_ports, listens, program, read_yaml, run, running
from kit import colour_folders, colour_model, convserve, plain, serving, wait_for

pytestmark = pytest.mark.real_data

CUSTOM_KINDS = {"ServiceMonitor", "InferenceService"}  # their schemas come with their operators
CONTROLLERS = "deployment,replicaset,job,serviceaccount,disruption,horizontalpodautoscaling"


def rendered(name):
    return list(yaml.safe_load_all(run("kubectl", "kustomize", DEPLOY / "kubernetes" / name)))


def the(kind, resources):
    (found,) = (resource for resource in resources if resource["kind"] == kind)
    return found


class Cluster:
    def __init__(self, config):
        self.options = [f"--kubeconfig={config}", f"--cache-dir={config.parent / 'cache'}"]

    def kubectl(self, *arguments, **options):
        return run("kubectl", *self.options, *arguments, **options)

    def is_ready(self):
        asked = subprocess.run([program("kubectl"), *self.options, "get", "--raw=/readyz"], capture_output=True)
        return asked.returncode == 0

    def get(self, namespace, *what):
        return json.loads(self.kubectl("get", "--namespace", namespace, "--output=json", *what))["items"]

    def apply(self, namespace, resources, status=0):
        """Into a namespace that enforces the restricted profile. An unknown field or any warning is a failure."""
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        space = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace, "labels": labels}}
        text = yaml.safe_dump_all([space, *(each for each in resources if each["kind"] not in CUSTOM_KINDS)])
        options = ["--namespace", namespace, "--validate=strict", "--warnings-as-errors"]
        return self.kubectl("apply", *options, "--filename=-", input=text, status=status)

    def two_pods_behind(self, namespace, service):
        selector = ",".join(f"{label}={value}" for label, value in service["spec"]["selector"].items())
        wait_for(lambda: len(self.get(namespace, "pods", "--selector", selector)) == 2)
        return self.get(namespace, "pods")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    store, peer, api = free_ports(3)
    token, key, config = secrets.token_hex(), folder / "accounts.key", folder / "kubeconfig"
    run("openssl", "genrsa", "-out", key, "2048")
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    address = {"server": f"https://127.0.0.1:{api}", "certificate-authority": str(folder / "apiserver.crt")}
    contents = {
        "clusters": [{"name": "test", "cluster": address}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    config.write_text(yaml.safe_dump(contents))
    with contextlib.ExitStack() as stack:

        def start(name, flags):
            options = (f"--{flag}={value}" for flag, value in flags.items())
            return stack.enter_context(running(name, *options, log=folder / f"{name}.log"))

        clients, peers = f"http://127.0.0.1:{store}", f"http://127.0.0.1:{peer}"
        etcd = {
            "data-dir": folder / "etcd",
            "listen-client-urls": clients,
            "advertise-client-urls": clients,
            "listen-peer-urls": peers,
            "initial-advertise-peer-urls": peers,
            "initial-cluster": f"default={peers}",
        }
        start("etcd", etcd).wait_until(lambda: listens(store))
        server = {
            "etcd-servers": clients,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": api,
            "endpoint-reconciler-type": "none",  # it refuses a loopback address
            "cert-dir": folder,
            "token-auth-file": folder / "tokens.csv",
            "authorization-mode": "RBAC",
            "service-account-issuer": "test",
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
            "service-cluster-ip-range": "10.96.0.0/24",
        }
        cluster = Cluster(config)
        start("kube-apiserver", server).wait_until(lambda: listens(api) and cluster.is_ready(), 120)
        manager = {
            "kubeconfig": config,
            "controllers": CONTROLLERS,
            "horizontal-pod-autoscaler-sync-period": "1s",
            "leader-elect": "false",
            "secure-port": 0,
        }
        start("kube-controller-manager", manager).wait_until(lambda: cluster.get("default", "serviceaccounts"))
        yield cluster


@pytest.mark.parametrize("name", ["base", "monitored", "queue-wait", "gpu"])
def test_the_cluster_makes_two_restricted_pods_behind_the_service(cluster, name):
    resources = rendered(name)
    cluster.apply(name, resources)
    service = the("Service", resources)
    pod = cluster.two_pods_behind(name, service)[0]["spec"]
    wait_for(lambda: cluster.get(name, "poddisruptionbudgets")[0]["status"]["expectedPods"] == 2)

    (container,) = pod["containers"]
    assert [port["targetPort"] for port in service["spec"]["ports"]] == [port["name"] for port in container["ports"]]
    assert container["securityContext"]["readOnlyRootFilesystem"]
    on_gpu = name == "gpu"
    assert container["image"] == ("convserve-cuda" if on_gpu else "convserve")
    assert ("nvidia.com/gpu" in container["resources"]["requests"]) == on_gpu
    metrics = cluster.get(name, "horizontalpodautoscalers")[0]["spec"]["metrics"]
    (adapted,) = read_yaml("kubernetes/queue-wait/adapter-values.yaml")["rules"]["custom"]
    custom = [metric["pods"]["metric"]["name"] for metric in metrics if "pods" in metric]
    assert custom == ([adapted["name"]["as"]] if name == "queue-wait" else [])


def test_the_cluster_refuses_a_misspelt_field_and_a_privilege(cluster):
    deployment = the("Deployment", rendered("base"))
    pod = deployment["spec"]["template"]["spec"]
    pod["enableServiceLink"] = False
    assert "unknown field" in cluster.apply("faulty", [deployment], status=1)
    del pod["enableServiceLink"], pod["securityContext"]["seccompProfile"]
    assert "restricted" in cluster.apply("faulty", [deployment], status=1)


def test_the_service_monitor_names_the_service_and_its_port():
    resources = rendered("monitored")
    service, monitor = the("Service", resources), the("ServiceMonitor", resources)["spec"]
    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert [each["port"] for each in monitor["endpoints"]] == [each["name"] for each in service["spec"]["ports"]]
    assert json.loads(the("ConfigMap", resources)["data"]["convserve.json"])["uid"] == "convserve"


def test_the_inference_service_is_a_valid_pod_that_answers_to_its_name(cluster, tmp_path):
    resource = the("InferenceService", rendered("kserve"))
    name, (container,) = resource["metadata"]["name"], resource["spec"]["predictor"]["containers"]
    template = {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": name}}
    cluster.apply("kserve", [template | {"template": {"spec": {"containers": [container]}}}])

    colour_model(tmp_path / f"{name}.onnx")
    with serving(env=os.environ | environment(container) | {"CONVSERVE_MODELS": str(tmp_path)}) as server:
        for probe in ("readinessProbe", "livenessProbe"):
            assert server.get(container[probe]["httpGet"]["path"]).status == 200
        assert server.get(f"/v2/models/{name}/ready").status == 200


def test_the_pods_of_the_job_train_one_model_together(cluster, tmp_path):
    resources = rendered("training")
    cluster.apply("training", resources)
    service = the("Service", resources)
    pods = sorted(cluster.two_pods_behind("training", service), key=lambda pod: pod["spec"]["hostname"])
    first_pod = f"{pods[0]['spec']['hostname']}.{service['metadata']['name']}"
    assert {pod["spec"]["subdomain"] for pod in pods} == {service["metadata"]["name"]}

    # Each pod's own command line, with what the kubelet, DNS and the volume would put in.
    colour_folders(tmp_path / "pictures", each=12)
    stand_ins = {first_pod: "127.0.0.1", "29500": str(free_ports(1)[0]), "/data": str(tmp_path), "cuda": "cpu"}
    with contextlib.ExitStack() as stack:
        nodes = []
        for pod in pods:
            (container,) = pod["spec"]["containers"]
            rank = pod["metadata"]["annotations"]["batch.kubernetes.io/job-completion-index"]
            assert "JOB_COMPLETION_INDEX" in [variable["name"] for variable in container["env"]]
            name, *words = [*container["command"], *container["args"], "--epochs", "2"]
            for old, new in (stand_ins | {"$(JOB_COMPLETION_INDEX)": rank}).items():
                words = [word.replace(old, new) for word in words]
            assert "--master-addr=127.0.0.1" in words
            env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
            options = {"log": tmp_path / f"{rank}.log", "env": env, "stop": signal.SIGTERM}
            nodes.append(stack.enter_context(running(Path(sys.executable).with_name(name), *words, **options)))
        for node in nodes:
            assert node.wait(300) == 0, node.log.read_text()[-3000:]
    assert "2 processes" in nodes[0].log.read_text()
    (tmp_path / "red.png").write_bytes(plain("red"))
    answer = json.loads(convserve("predict", tmp_path / "run/model.onnx", tmp_path / "red.png", "--json").stdout)
    assert answer["predictions"][0]["label"] == "red"

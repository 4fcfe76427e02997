"""Two replicas behind deploy/nginx.conf are replaced in turn, while clients check every answer."""

import collections
import contextlib
import http.client
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from deploy.programs import DEPLOY, environment, free_ports, listens, read_yaml, running
from kit import COLOURS, Server, colour_model, plain, wait_for

pytestmark = pytest.mark.real_data

(CONTAINER,) = read_yaml("kubernetes/base/deployment.yaml")["spec"]["template"]["spec"]["containers"]
CLIENTS, MOST_REQUESTS_EACH = 8, 20_000
ROUTING_LAG_S = 0.5


class Fleet(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.replicas = folder, {}
        self.front, *self.ports = free_ports(3)
        self.model = colour_model(folder / "colours.onnx", ballast=1)  # so that requests are always in flight
        self.outcomes = []

    def start_replica(self, port, drain_delay_s):
        env = os.environ | environment(CONTAINER) | {"CONVSERVE_DRAIN_DELAY_S": str(drain_delay_s)}
        command = [sys.executable, "-m", "convserve", "serve", self.model, "--port", port, "--cores", 1]
        process = self.enter_context(running(*command, env=env, log=self.folder / f"{port}.log"))
        self.replicas[port] = replica = Server(process, port)
        process.wait_until(lambda: listens(port))
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert replica.get(CONTAINER[probe]["httpGet"]["path"]).status == 200

    def start_nginx(self, edits):
        site = (DEPLOY / "nginx.conf").read_text()
        for old, new in edits.items():
            assert old in site
            site = site.replace(old, new)
        for old, new in zip((8000, 8001, 8002), (self.front, *self.ports), strict=True):
            site = site.replace(f"127.0.0.1:{old}", f"127.0.0.1:{new}")
        spill = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        main = f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {spill}\n{site}}}"
        (self.folder / "nginx.conf").write_text(main)
        command = ["nginx", "-p", self.folder, "-c", "nginx.conf", "-e", "stderr"]
        process = self.enter_context(running(*command, log=self.folder / "nginx.log"))
        process.wait_until(lambda: listens(self.front))

    @contextlib.contextmanager
    def under_load(self):
        """Each client keeps one connection, and never retries."""
        done = threading.Event()

        def client(colour):
            with Server(None, self.front).connect() as connection:
                for _ in range(MOST_REQUESTS_EACH):
                    try:
                        connection.request("POST", "/predict?top_k=1", plain(colour))
                        response = connection.getresponse()
                        right = colour.encode() in response.read()
                        self.outcomes.append("right" if right else response.status)
                    except (OSError, http.client.HTTPException) as error:
                        self.outcomes.append(type(error).__name__)
                    if done.is_set():
                        return
                raise AssertionError("the load ran out before the restart was over")

        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(client, list(COLOURS)[number % 3]) for number in range(CLIENTS)]
            try:
                yield
            finally:
                done.set()
        for each in clients:
            each.result()

    def wait_for_traffic(self, port):
        wait_for(lambda: self.replicas[port].metric("convserve_requests_total", route="/predict", status="200") > 30)


@pytest.fixture
def fleet(tmp_path):
    with Fleet(tmp_path) as fleet:
        yield fleet
    print(collections.Counter(fleet.outcomes))


def test_no_request_fails_behind_nginx_whether_a_replica_is_stopped_or_killed(fleet):
    for port in fleet.ports:
        fleet.start_replica(port, drain_delay_s=1)
    fleet.start_nginx({})
    assert Server(None, fleet.front).post("/predict", plain("red", (1500, 1500), "BMP")).status == 200  # 7 MB
    first, second = fleet.ports
    with fleet.under_load():
        fleet.wait_for_traffic(first)
        for port, stop in ((first, signal.SIGTERM), (second, signal.SIGTERM), (first, signal.SIGKILL)):
            fleet.replicas[port].process.send_signal(stop)
            assert fleet.replicas[port].process.wait(30) == (0 if stop == signal.SIGTERM else -stop)
            fleet.start_replica(port, drain_delay_s=1)
            fleet.wait_for_traffic(port)
    assert set(fleet.outcomes) == {"right"}


@pytest.mark.parametrize(("drain_delay_s", "outcomes"), [(2, {"right"}), (0, {"right", 502})])
def test_without_retries_it_is_the_drain_delay_that_saves_requests(fleet, drain_delay_s, outcomes):
    """As in Kubernetes: nothing is sent twice, and routing hears of a replica's end only after its SIGTERM."""
    first, second = fleet.ports
    gone = {port: fleet.folder / f"{port}.gone" for port in fleet.ports}
    route = f"""set $to convserve;
        if (-f {gone[first]}) {{ set $to 127.0.0.1:{second}; }}
        if (-f {gone[second]}) {{ set $to 127.0.0.1:{first}; }}
        proxy_pass http://$to;"""
    for port in fleet.ports:
        fleet.start_replica(port, drain_delay_s)
    fleet.start_nginx({"proxy_pass http://convserve;": route, "error non_idempotent": "off"})
    with fleet.under_load():
        fleet.wait_for_traffic(first)
        for port in fleet.ports:
            fleet.replicas[port].process.terminate()
            time.sleep(ROUTING_LAG_S)
            gone[port].touch()
            assert fleet.replicas[port].process.wait(30) == 0
            fleet.start_replica(port, drain_delay_s)
            gone[port].unlink()
            fleet.wait_for_traffic(port)
    assert set(fleet.outcomes) == outcomes

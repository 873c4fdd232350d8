"""The files in deploy/: their validators accept them, and their commands and probes work."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from sheepgroup.testing import needs
from sheepgroup.testing.cluster import wait_until
from sheepgroup.testing.network import Network
from tests.functional.containers.engine import DEPLOY, Container, compose_specs, kubernetes_objects, pod_specs

pytestmark = pytest.mark.drivers("knet")


def test_compose_accepts_its_file():
    needs.require(shutil.which("docker-compose"), "needs docker-compose: it is on conda-forge")
    subprocess.run(["docker-compose", "-f", DEPLOY / "compose.yaml", "config", "--quiet"], check=True)


def test_the_manifests_fit_the_schemas_of_kubernetes():
    validator = Path(sys.executable).with_name("kubernetes-validate")
    done = subprocess.run([validator, "--strict", DEPLOY / "kubernetes.yaml"], capture_output=True, text=True)
    assert (done.returncode, done.stdout.count(" passed ")) == (0, len(kubernetes_objects())), done


def test_the_manifests_ask_for_what_the_namespaces_below_take_for_granted():
    objects = kubernetes_objects()
    service, pods, budget = (
        objects[kind]["spec"] for kind in ("Service", "StatefulSet", "PodDisruptionBudget")
    )
    assert pods["podManagementPolicy"] == "Parallel"
    assert service["clusterIP"] == "None" and service["publishNotReadyAddresses"]
    assert pods["serviceName"] == objects["Service"]["metadata"]["name"]
    assert pods["template"]["spec"]["securityContext"]["fsGroupChangePolicy"] == "OnRootMismatch"
    assert service["selector"] == budget["selector"]["matchLabels"] == pods["template"]["metadata"]["labels"]


@contextmanager
def containers_of(cluster, specs):
    with Network(len(specs)) as network:
        hosts_file = cluster.folder / "hosts"
        placed = list(zip(specs, network.hosts, strict=True))
        lines = [f"{host.address} {spec.dns_name} {spec.name}\n" for spec, host in placed]
        hosts_file.write_text("127.0.0.1 localhost\n" + "".join(lines))
        hosts_file.chmod(0o644)
        yield [Container(cluster, spec, host, hosts_file) for spec, host in placed]


def start(containers, port=7200, path="/metrics"):
    for container in containers:
        container.start()
    wait_until(lambda: all(container.answers(port, path) for container in containers), "answers")


def format_and_put(containers):
    first, here = containers[0], "Here: " + ", ".join(container.spec.name for container in containers)
    wait_until(lambda: here in first.run("sheepgroup", "cluster", "info", status=None).stdout, here)
    first.run("sheepgroup", "cluster", "format")
    wait_until(lambda: all(container.is_ready() for container in containers), "readiness")
    first.run("sheepgroup", "object", "put", "greeting", "-", input="baa")


def stop(container):
    os.kill(container.pid, signal.SIGTERM)
    assert container.process.wait(60) == 0


def test_the_services_of_the_compose_file_make_one_key_and_one_cluster(cluster):
    needs.namespaces()
    with containers_of(cluster, list(compose_specs(cluster.folder / "volumes"))) as services:
        start(services)
        format_and_put(services)
        stop(services[0])
        assert services[1].run("sheepgroup", "object", "get", "greeting").stdout == "baa"


def test_pods_are_alive_while_they_wait_and_ready_only_with_all_copies(cluster):
    needs.namespaces()
    (container,) = kubernetes_objects()["StatefulSet"]["spec"]["template"]["spec"]["containers"]
    probe = container["livenessProbe"]["httpGet"]
    assert probe == container["startupProbe"]["httpGet"]
    ports = {each["name"]: each["containerPort"] for each in container["ports"]}
    port = ports[probe["port"]]
    with containers_of(cluster, list(pod_specs(cluster.folder / "volumes", cluster.key_file))) as pods:
        # A pod's name resolves only some time after its start.
        names = pods[0].hosts_file.read_text()
        pods[0].hosts_file.write_text("127.0.0.1 localhost\n")
        for pod in pods:
            pod.start()
        wait_until(lambda: all(pod.spec.dns_name in pod.log_file.read_text() for pod in pods), "the starts")
        pods[0].hosts_file.write_text(names)
        format_and_put(pods)
        members = json.loads(pods[0].run("sheepgroup", "cluster", "info", "--json").stdout)["members"]
        stores = {f"{pod.spec.dns_name}:{ports['store']}" for pod in pods}
        assert {member["store_address"] for member in members} == stores
        stop(pods[2])
        assert not pods[0].is_ready()

        pods[0].run("sheepgroup", "cluster", "shutdown", status=None)  # It ends with its container.
        assert [pod.process.wait(60) for pod in pods] == [0, 0, 0]
        start(pods[:1], port, probe["path"])
        assert pods[0].run("sheepgroup", "cluster", "wait", "--timeout", 0.5, status=None).returncode == 1
        assert pods[0].answers(port, probe["path"])

        start(pods[1:], port, probe["path"])
        wait_until(lambda: all(pod.is_ready() for pod in pods), "readiness")
        assert pods[2].run("sheepgroup", "object", "get", "greeting").stdout == "baa"

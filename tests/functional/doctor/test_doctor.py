"""The doctor on real nodes, each in a network namespace."""

import asyncio
import json
import socket

import grpc
import pytest

from sheepgroup.client import Client
from sheepgroup.errors import Unavailable
from sheepgroup.rpc import keys
from sheepgroup.rpc.channels import open_channel
from sheepgroup.rpc.credentials import Credentials, Role
from sheepgroup.rpc.diagnostics_pb2 import DialBackRequest, Probe, Target
from sheepgroup.rpc.diagnostics_pb2_grpc import DiagnosticsStub
from sheepgroup.testing import needs
from sheepgroup.testing.cluster import SHEEPGROUP
from sheepgroup.testing.network import Network


@pytest.fixture
def network(request):
    needs.namespaces()
    with Network(3, **getattr(request, "param", {})) as network:
        yield network


@pytest.fixture
def knet(network, make_cluster):
    """Three nodes on port 7000, none started. They share this kernel, and so a zone."""
    cluster = make_cluster("knet", args=["--zone", "z"])
    network.seat(cluster)
    for node in cluster.nodes.values():
        node.port = 7000
    return cluster


def doctor_words(cluster, number, *more):
    command = cluster._serve_command(cluster[number])
    return ["doctor", *command[command.index("serve") + 1 :], *more]


def doctor(cluster, number, *more, status, **options):
    done = cluster.run(*doctor_words(cluster, number, "--json", *more), node=number, status=None, **options)
    report = json.loads(done.stdout)
    assert (done.returncode, done.stderr) == (min(len(texts(report, "problem")), 1), "")
    # How quick the disk is under other tests is not for these to assert.
    report["findings"] = [each for each in report["findings"] if not each["text"].startswith("A sync in")]
    assert min(len(texts(report, "problem")), 1) == status, texts(report, "problem")
    assert all(finding["remedy"] for finding in report["findings"] if finding["result"] != "ok")
    return report


def texts(report, result, check=None):
    found = (each for each in report["findings"] if each["result"] == result)
    return sorted(each["text"] for each in found if check in (None, each["check"]))


def test_a_sound_cluster_passes_every_check_and_is_not_disturbed(knet):
    term = knet.start(0, 1, 2).format().info().term
    report = doctor(knet, 0, status=0)
    assert report["started"] and not texts(report, "unchecked")
    assert report["fingerprint"] in knet.run("key", "list").stdout
    assert [len(texts(report, "ok", check)) for check in ("port-out", "port-in", "clock")] == [6, 6, 2]
    assert sum("path MTU is 1500." in text for text in texts(report, "ok", "mtu")) == 4
    assert knet.info().term == term


def test_each_closed_port_is_named_with_its_direction(knet, network):
    knet.start(0, 1, 2)
    a, b, c = (host.address for host in network.hosts)
    network[1].rule("udp dport 7000 drop")
    network[1].rule("tcp dport 7100 reject with tcp reset")
    network[2].rule("tcp dport 7000 reject with tcp reset")
    network[0].rule("tcp dport 7000 reject with tcp reset")
    assert texts(doctor(knet, 0, status=1), "problem") == [
        f"A node runs at {c}:7000, but this node cannot reach it on TCP: connection refused.",
        f"From n1 to this node, the daemon port (TCP {a}:7000) is closed: connection refused.",
        f"From this node to n1, the knet port (UDP {b}:7000) is closed: no answer.",
        f"From this node to n1, the store port (TCP {b}:7100) is closed: connection refused.",
    ]


def test_before_a_start_the_way_back_is_tried_and_nothing_is_made(knet, network):
    knet[1].spec = f"knet:{knet[1].address}"  # So it knows n0 only as the caller.
    knet.start(1)
    network[0].rule("udp dport 7000 drop")
    network[2].rule("drop")
    report = doctor(knet, 0, status=1)
    assert texts(report, "problem") == [
        f"From n1 to this node, the knet port (UDP {knet[0].address}) is closed: no answer.",
        f"This node cannot reach {knet[2].address} on TCP: no answer.",
    ]
    assert len(texts(report, "ok", "port-in")) == 2 and not texts(report, "ok", "zone")
    assert not report["started"] and not knet[0].dir.exists()


@pytest.mark.parametrize("network", [{"ipv6": True, "links": 2}], indirect=True)
def test_machines_check_each_other_while_no_node_runs(knet, network):
    knet.spec = f"knet:{knet[0].address},{knet[1].address}"
    knet[0].spec = f"knet:{knet[0].address}"
    for number in (0, 1):
        knet[number].config = f'[[knet.links]]\nhost = "{network[number].addresses[1]}"\n'
    first = knet.spawn(*doctor_words(knet, 0, "--stay", 60), node=0)
    assert "Answering at" in first.stderr.readline()
    network[0].drop_above(1333, link=1)
    report = doctor(knet, 1, status=1)
    [small] = texts(report, "problem")
    assert f"[{network[0].addresses[1]}]:7000), the path MTU is 1333," in small
    assert [len(texts(report, "ok", check)) for check in ("port-out", "port-in")] == [4, 3]
    # The second link is neither where the call came from nor a known node's.
    [skipped] = texts(report, "unchecked")
    assert network[1].addresses[1] in skipped
    with (
        Client(knet[0].address, knet.credentials()) as client,
        pytest.raises(Unavailable, match="not started"),
    ):
        client.info()


@pytest.mark.cluster(store=False)
@pytest.mark.parametrize("network", [{"mtu": 9000, "offload": False}], indirect=True)
def test_a_small_mtu_is_found_in_the_direction_that_has_it(knet, network):
    knet.spec = f"knet:{knet[0].address},{knet[1].address}"
    knet.start(0, 1)
    network[0].rule("meta length > 4321 drop")
    udp, tcp = texts(doctor(knet, 0, status=1), "problem")
    assert udp.startswith("From n1 to this node") and "path MTU is 4321, but the sender's is 9000" in udp
    assert "a large one hangs" in tcp


@pytest.mark.cluster(store=False)
def test_a_wrong_key_a_skewed_clock_and_a_shared_host_are_named(knet, tmp_path):
    needs.program("faketime")
    keys.ensure_keys(tmp_path / "other.key")
    knet[1].args = ["--zone", "elsewhere"]
    knet[2].args = ["--key-file", tmp_path / "other.key"]
    knet.launch(1, 2).wait_status("unformatted", 1).wait_log(2, "another cluster key")
    skewed = ["faketime", "--exclude-monotonic", "-f", "-1h", *SHEEPGROUP]
    report = doctor(knet, 0, status=1, program=skewed)
    clock, key, zone = texts(report, "problem")
    assert "clock of n1" in clock and "ahead of" in clock and abs(float(clock.split()[5]) - 3600) < 5
    assert key == f"The node at {knet[2].address} has another cluster key than {report['fingerprint']}."
    assert zone.endswith("n0 (zone z), n1 (zone elsewhere).")
    assert not [
        each for each in report["findings"] if each["peer"] == knet[2].address and each["check"] == "clock"
    ]


def test_debians_hosts_line_and_a_full_disk_are_named(knet, tmp_path):
    (tmp_path / "hosts").write_text("127.0.0.1 localhost\n127.0.1.1 shed\n")
    knet[0].dir.mkdir()
    mounts = f"mount --bind {tmp_path}/hosts /etc/hosts && mount -t tmpfs -o size=8m none {knet[0].dir}"
    knet[0].host, knet.spec = "shed", "knet:shed:7000"
    program = ["unshare", "--mount", "sh", "-c", f'{mounts} && exec "$@"', "sh", *SHEEPGROUP]
    said = knet.run(*doctor_words(knet, 0), node=0, status=1, program=program).stdout
    assert "line 2 of /etc/hosts maps shed to 127.0.1.1" in said
    assert "8 MiB free, too little" in said and "\n2 problems, 1 unchecked" in said


def test_zookeepers_servers_a_missing_key_and_a_foreign_directory_are_named(make_cluster, zookeeper_server):
    cluster = make_cluster("zookeeper", store=False)
    closed = f"127.0.0.1:{cluster.ports.reserve()}"
    cluster.spec = f"zookeeper:{zookeeper_server.address},{closed}/doctor"
    cluster.key_file.unlink()
    (cluster[0].dir / "photos").mkdir(parents=True)
    report = doctor(cluster, 0, status=1)
    problems = {each["check"]: each["peer"] for each in report["findings"] if each["result"] == "problem"}
    assert problems == {"key": None, "directory": None, "zookeeper": closed}
    assert zookeeper_server.address in texts(report, "ok", "zookeeper")[0]
    assert not cluster.key_file.exists()


def test_settings_come_from_the_environment_and_another_nodes_port_is_named(make_cluster):
    cluster = make_cluster("local", store=False).start(0)
    env = {"SHEEPGROUP_DIR": str(cluster[1].dir), "SHEEPGROUP_DRIVER": cluster.spec}
    report = cluster.json("doctor", status=1, env=env | {"SHEEPGROUP_LISTEN": cluster[0].address})
    [taken] = texts(report, "problem", "listen")
    assert "The node n0 runs there, from another directory" in taken


def test_a_named_peer_is_checked_without_udp_and_a_key_that_was_not_loaded_is_named(make_cluster):
    cluster = make_cluster("local", store=False).start(1)
    keys.write_keys(cluster.key_file, (*keys.read_keys(cluster.key_file), keys.new_key()), replace=True)
    report = doctor(cluster, 0, "--peer", cluster[1].address, status=0)
    assert [len(texts(report, "ok", check)) for check in ("port-out", "port-in", "mtu")] == [1, 1, 1]
    assert "as in a rotation" in texts(report, "ok", "key")[1]
    [stale] = texts(doctor(cluster, 1, status=1), "problem")
    assert "but the node runs with" in stale


@pytest.mark.parametrize("wrong", [["--peer", "no port"], ["--driver", "knet:a..b:7000"]])
def test_a_malformed_peer_is_refused_with_a_sentence(make_cluster, wrong):
    cluster = make_cluster("local")
    assert "is not HOST:PORT" in cluster.run(*doctor_words(cluster, 0, *wrong), status=2).stderr


def test_a_node_dials_back_only_for_an_admin_and_only_the_callers_host(make_cluster):
    cluster = make_cluster("local", store=False).start(0)

    async def dial_back(role, *addresses):
        credentials = Credentials.issue(keys.read_keys(cluster.key_file), role)
        request = DialBackRequest(targets=[Target(address=address) for address in addresses])
        async with open_channel(cluster[0].address, credentials) as channel:
            try:
                reply = await DiagnosticsStub(channel).DialBack(request, timeout=60)
            except grpc.aio.AioRpcError as error:
                return error.code()
        return [probe.outcome for probe in reply.probes]

    with socket.create_server(("127.0.0.1", 0)) as own, socket.create_server(("127.0.0.2", 0)) as other:
        both = ["{}:{}".format(*server.getsockname()) for server in (own, other)]
        assert asyncio.run(dial_back(Role.ADMIN, *both)) == [Probe.OUTCOME_OPEN, Probe.OUTCOME_NOT_ALLOWED]
        assert asyncio.run(dial_back(Role.WRITER, *both)) == grpc.StatusCode.PERMISSION_DENIED
        assert asyncio.run(dial_back(Role.ADMIN, *both * 9)) == grpc.StatusCode.INVALID_ARGUMENT
        assert asyncio.run(dial_back(Role.ADMIN, "no port")) == grpc.StatusCode.INVALID_ARGUMENT
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()

"""What an operator sets up around a daemon: its settings, logs, health checks and systemd."""

import asyncio
import json
import os
import signal
import socket

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from sheepgroup.rpc.channels import open_channel
from tests.functional.checks import exits_with

pytestmark = [pytest.mark.drivers("local"), pytest.mark.cluster(store=False)]


def reload(cluster, number, text):
    cluster[number].config_file.write_text(text)
    os.kill(cluster[number].pid, signal.SIGHUP)


def test_a_flag_comes_before_the_environment_and_that_before_the_file(cluster):
    cluster.config = 'zone = "file"'
    cluster[0].args = ["--zone", "flag"]
    cluster[0].env = cluster[1].env = {"SHEEPGROUP_ZONE": "environment"}
    cluster.start(0, 1, 2)
    assert [cluster.info(n).reply.node.zone for n in range(3)] == ["flag", "environment", "file"]


def test_sighup_changes_the_zone_and_names_what_needs_a_restart(cluster):
    cluster.config = 'zone = "old"'
    cluster.start(0).format()
    reload(cluster, 0, 'zone = "new"\ntimeout = 5')
    cluster.wait_log(0, "The configuration was reloaded").wait_log(0, "only with a restart: timeout")
    assert [member.zone for member in cluster.history(0)[-1].members] == ["new"]


def test_a_bad_file_leaves_the_old_settings_in_force(cluster):
    cluster.config = 'zone = "old"'
    cluster.start(0).format()
    reload(cluster, 0, 'zone = "new"\nlog_levl = "debug"')
    cluster.wait_log(0, "The old settings stay in force").wait_log(0, "did you mean 'log_level'?")
    info = cluster.info(0)
    assert (info.status, info.epoch, info.reply.node.zone) == ("running", 1, "old")


@pytest.mark.cluster(store=True)
def test_every_json_log_line_parses(cluster):
    cluster.args = ["--log-format", "json"]
    cluster.start(0).format().stop(0)
    lines = [json.loads(line) for line in cluster[0].log().splitlines()]
    assert any(line["node"] == "n0" and line["message"].startswith("Epoch 1 ") for line in lines)


@pytest.mark.parametrize(
    ("config", "args", "status", "cause"),
    [
        ('log_format = "json"', ["--key-file", "/dev/null"], 1, "not a cluster key"),
        ('log_format = "json"\ntimeout = 0', [], 2, "timeout"),
        ("not TOML", ["--log-format", "json"], 2, "not valid TOML"),
    ],
)
def test_the_last_words_of_a_node_are_json_too(cluster, config, args, status, cause):
    cluster.config, cluster.args = config, args
    last = json.loads(exits_with(cluster, 0, status))
    assert last["level"] == "error" and cause in last["message"]


@pytest.mark.cluster(store=True)
def test_sighup_reaches_the_log_of_the_storage_node(cluster):
    cluster.config = 'log_format = "text"'
    cluster.start(0).format()
    reload(cluster, 0, 'log_format = "json"')
    cluster.wait_log(0, "The configuration was reloaded").objects().put("a turn for its threads", b"")
    os.kill(cluster[0].pid, signal.SIGKILL)
    cluster.wait_log(0, "its group daemon is gone")
    assert json.loads(cluster[0].log().splitlines()[-1])["node"] == "n0 store"


def test_a_zone_cannot_forge_a_log_line(cluster):
    cluster.start(0).format().client().set_placement(zone="a\nforged\x1b[2J")
    assert "a\\nforged\\x1b[2J" in cluster[0].log()


def test_the_health_check_passes_only_while_the_cluster_runs(cluster):
    async def check():
        async with open_channel(cluster[0].address, cluster.credentials()) as channel:
            reply = await health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest(), timeout=30
            )
            return health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status)

    cluster.start(0)
    assert asyncio.run(check()) == "NOT_SERVING"
    cluster.format()
    assert asyncio.run(check()) == "SERVING"


def test_systemd_hears_of_readiness_status_watchdog_and_stopping(cluster):
    name = f"sheepgroup-test-{os.getpid()}"
    heard = []
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{name}")
        systemd.settimeout(30)

        def hear(start, times=1):
            while sum(line.startswith(start) for line in heard) < times:
                heard.append(systemd.recv(4096).decode())

        cluster[0].env = {"NOTIFY_SOCKET": f"@{name}", "WATCHDOG_USEC": "1500000"}
        cluster.launch(0)
        hear("READY=1")
        cluster.format()
        hear("STATUS=running: Health is ok")
        hear("WATCHDOG=1", times=2)
        cluster.stop(0)
        hear("STOPPING=1")
    assert "STATUS=running: Health is ok. Epoch 1 is running with n0." in heard


def test_a_witness_whose_directory_is_deleted_leaves_at_the_next_epoch_and_says_why(cluster):
    cluster.start(0, 1, 2).format()
    (cluster[2].dir / "epochs").unlink()
    cluster.stop(1)
    assert cluster.wait_exit(2) == 1
    assert "its disk failed" in cluster.wait_running(0).history(0)[-1].cause

"""Where gRPC's defaults and habits differ from what the clients promise."""

import asyncio
import os
import signal
import sys
from pathlib import Path

import pytest

from sheepgroup.errors import Unavailable, WrongState
from sheepgroup.limits import MAX_NOTE_BYTES, MAX_RPC_BYTES
from sheepgroup.rpc import admin_pb2, admin_pb2_grpc
from sheepgroup.rpc.channels import explain, open_channel
from sheepgroup.rpc.credentials import Role
from sheepgroup.rpc.server import make_server, requires, stop_server
from sheepgroup.testing.cluster_host import PATIENCE_S, wait_until

A_CLOSED_LOOP = """
import asyncio, os
from sheepgroup.client import AsyncClient, Client

async def leave_a_read_under_way():
    events = AsyncClient().watch(notes=True)
    while not (await anext(events)).HasField("state"):
        pass
    reading = asyncio.ensure_future(anext(events))
    await asyncio.sleep(0)
    return reading

with Client() as client, client.watch(notes=True) as events:
    loop = asyncio.new_event_loop()
    reading = loop.run_until_complete(leave_a_read_under_way())
    loop.close()
    for _ in range(3):
        client.notify(b"completes the read, too late")
        while not events.next(60).notes.payloads:
            pass
os._exit(0)
"""


def test_a_completion_for_a_closed_event_loop_troubles_no_other(running):
    assert running.run("-c", A_CLOSED_LOOP, program=[sys.executable]).stderr == ""


def test_a_client_leaves_other_errors_to_the_handler_of_its_loop(running):
    async def fail_in_a_callback():
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(lambda _, context: heard.append(context["exception"]))
        async with running.async_client() as client:
            await client.info()
            loop.call_soon(loop.run_forever)
            await client.info()

    heard = []
    asyncio.run(fail_in_a_callback())
    assert list(map(type, heard)) == [RuntimeError]


def test_a_blocking_client_whose_first_call_is_attach_opens_its_channel_on_its_own_loop(idle):
    idle[0].args = ["--attach"]
    idle.launch(0).wait_info(0, bool)
    with idle.new_client() as client, client.attach() as attachment:
        assert attachment.name == client.info().node.name


def test_a_client_refuses_a_second_event_loop(running):
    client = running.async_client()
    asyncio.run(client.info())
    with pytest.raises(WrongState, match="event loop"):
        asyncio.run(client.info())


def test_closing_a_client_fails_its_calls_and_does_not_cancel_their_callers(running):
    async def close_under_a_watch():
        async with running.async_client() as client:
            events = client.watch()
            while not (await anext(events)).HasField("state"):
                pass
        for call in (anext(events), client.info()):
            with pytest.raises(Unavailable, match="closed"):
                await call

    asyncio.run(close_under_a_watch())


def test_a_node_that_dies_under_a_write_is_unavailable(idle):
    async def send_until_stuck():
        async with idle.async_client() as client, client.sender() as sender:
            await sender.send(b"")
            await sender.flush()
            idle.freeze(0)
            for _ in range(5):
                await sender.send(bytes(MAX_NOTE_BYTES))
            asyncio.get_running_loop().call_later(0.1, idle.kill, 0)

    idle.start(0).format()
    with pytest.raises(Unavailable):
        asyncio.run(send_until_stuck())


class Extremes(admin_pb2_grpc.AdminServicer):
    @requires(Role.READER)
    async def Info(self, request, context):
        return admin_pb2.ClusterInfo()

    @requires(Role.READER)
    async def Shutdown(self, request, context):
        raise WrongState("A name that is \udcff not UTF-8, and a long one: " + "\U0001f411" * 5000)

    @requires(Role.READER)
    async def BreakLock(self, request, context):
        return admin_pb2.BreakLockReply(broken=[admin_pb2.Lock.Claim(process="p" * 255)] * 20_000)


def ask_extremes(cluster, ask):
    async def serve_and_ask():
        server, port = make_server("127.0.0.1:0", cluster.credentials())
        admin_pb2_grpc.add_AdminServicer_to_server(Extremes(), server)
        await server.start()
        try:
            async with open_channel(f"127.0.0.1:{port}", cluster.credentials()) as channel:
                return await ask(admin_pb2_grpc.AdminStub(channel))
        finally:
            await stop_server(server, 0)

    return asyncio.run(serve_and_ask())


def test_a_burst_of_calls_waits_and_none_is_dropped(idle):
    async def burst(admin):
        await admin.Info(admin_pb2.InfoRequest())
        return await asyncio.gather(*(admin.Info(admin_pb2.InfoRequest()) for _ in range(2000)))

    assert len(ask_extremes(idle, burst)) == 2000


def test_a_long_error_in_any_script_arrives_as_itself(idle):
    async def fail(admin):
        (error,) = await asyncio.gather(admin.Shutdown(admin_pb2.ShutdownRequest()), return_exceptions=True)
        return explain(error, "")

    error = ask_extremes(idle, fail)
    assert isinstance(error, WrongState) and str(error).endswith("\U0001f411" * 100)


def test_a_reply_may_be_larger_than_a_request(idle):
    reply = ask_extremes(idle, lambda admin: admin.BreakLock(admin_pb2.BreakLockRequest()))
    assert reply.ByteSize() > MAX_RPC_BYTES


HASTY_CLIENTS = """
import os
from sheepgroup.rpc import channels, server
names = "grpc.keepalive_time_ms", "grpc.keepalive_timeout_ms", "grpc.http2.ping_timeout_ms"
channels.KEEPALIVE_OPTIONS = [(name, int(os.environ["HASTE_MS"])) for name in names]
"""


def test_a_daemon_that_is_paused_past_the_keepalive_keeps_its_storage_node(make_cluster, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(HASTY_CLIENTS)
    cluster = make_cluster()
    cluster[0].env = {"PYTHONPATH": str(tmp_path), "HASTE_MS": "200"}
    watch = cluster.start(0).format().spawn("epoch", "watch", env=cluster[0].env | {"HASTE_MS": "1500"})
    watch.stdout.readline()
    os.kill(cluster[0].pid, signal.SIGSTOP)
    assert watch.wait(PATIENCE_S) == 1  # By now the storage node's keepalive would have run out too.
    os.kill(cluster[0].pid, signal.SIGCONT)
    assert cluster.wait_running().objects().put("still there", b"").version


HASTY_SERVERS = """
from sheepgroup.rpc import server
waits = {"grpc.keepalive_time_ms": 100, "grpc.keepalive_timeout_ms": 2000, "grpc.http2.ping_timeout_ms": 2000}
server.KEEPALIVE_OPTIONS = list((dict(server.KEEPALIVE_OPTIONS) | waits).items())
"""


def established_connections(pid):
    process, sockets = Path(f"/proc/{pid}"), set()
    for table in ("tcp", "tcp6"):
        rows = map(str.split, (process / "net" / table).read_text().splitlines())
        sockets |= {f"socket:[{row[9]}]" for row in rows if row[3] == "01"}
    return sockets & set(map(os.readlink, (process / "fd").iterdir()))


def test_a_storage_node_that_is_paused_past_the_keepalive_rejoins(make_cluster, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(HASTY_SERVERS)
    cluster = make_cluster()
    cluster[0].env = {"PYTHONPATH": str(tmp_path)}
    watch = cluster.start(0).format().spawn("epoch", "watch")
    watch.stdout.readline()
    store = next(pid for pid in cluster.pids(0) if pid != cluster[0].pid)
    os.kill(store, signal.SIGSTOP)
    cluster.wait_log(0, "waits for its storage node")
    os.kill(watch.pid, signal.SIGSTOP)
    wait_until(lambda: not established_connections(watch.pid))  # Any other client is cut off by now.
    os.kill(watch.pid, signal.SIGCONT)
    os.kill(store, signal.SIGCONT)
    assert cluster.wait_running().objects().put("back again", b"").version

"""A certificate that expires while its connection is open."""

import asyncio
import io
import os
import time
from contextlib import aclosing
from datetime import timedelta

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2_grpc

from sheepgroup.client import AsyncClient
from sheepgroup.client.store import AsyncStoreClient
from sheepgroup.errors import Denied
from sheepgroup.rpc.channels import open_channel
from sheepgroup.rpc.credentials import Credentials, Role
from sheepgroup.rpc.keys import read_keys
from sheepgroup.testing.cluster_host import PATIENCE_S


def brief(cluster, role):
    return Credentials.issue(read_keys(cluster.key_file), role, timedelta(seconds=5))


async def refused(work):
    with pytest.raises(Denied, match=r"certificate expired at .* `sheepgroup key export`"):
        await asyncio.wait_for(work, PATIENCE_S / 2)


async def drain(stream):
    async for _ in stream:
        pass


class Endless(io.RawIOBase):
    def read(self, size):
        time.sleep(0.1)
        return bytes(size)


class SlowReader(io.RawIOBase):
    """Takes nothing before `lock` is lost, so that the node is stuck in a write when its time is up."""

    def __init__(self, lock):
        self.lock = lock

    def write(self, data):
        while self.lock.held:
            time.sleep(0.05)
        return len(data)


def test_calls_are_refused_streams_end_and_locks_pass_on(make_cluster):
    cluster = make_cluster("local").start(0).format(1)
    cluster.objects().put("large", os.urandom(1 << 20) * 48)

    async def send(client):
        async with client.sender() as sender:
            while True:
                await sender.send(b"note")
                await asyncio.sleep(0.01)

    async def put(store):
        while True:
            await store.put("small", b"in time")
            await asyncio.sleep(0.01)

    async def denied(stream):
        with pytest.raises(grpc.aio.AioRpcError, match="expired"):
            await asyncio.wait_for(drain(stream), PATIENCE_S / 4)

    async def outlive():
        address, credentials = cluster[0].address, brief(cluster, Role.WRITER)
        async with (
            AsyncClient(address, credentials) as client,
            AsyncStoreClient(address, credentials) as store,
            open_channel(address, credentials) as channel,
            cluster.async_client() as key_holder,
            aclosing(client.watch()) as events,
        ):
            lock = await client.acquire("disk")

            async def succeed():
                async with key_holder.lock("disk", wait=PATIENCE_S / 4):
                    assert time.monotonic() > lock.valid_until and "expired" in lock.why_lost

            await asyncio.gather(
                refused(drain(events)),
                refused(send(client)),
                refused(client.acquire("disk")),
                refused(put(store)),
                refused(store.put_from("endless", Endless())),
                refused(store.get_into("large", SlowReader(lock))),
                denied(health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())),
                succeed(),
            )
            for call in (
                client.info(),
                client.notify(b"late"),
                store.put("small", b"late"),
                store.get("small"),
            ):
                await refused(call)
            reflection = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo()
            await denied(reflection)

    asyncio.run(outlive())
    assert cluster.objects().get("small") == b"in time"


def test_an_attached_storage_node_is_let_go(make_cluster):
    cluster = make_cluster("local", store=False)
    cluster[0].args = ["--attach"]
    cluster.launch(0).wait_info(0, lambda info: True)

    async def outlive():
        async with (
            AsyncClient(cluster[0].address, brief(cluster, Role.NODE)) as client,
            client.attach() as tie,
        ):
            await refused(tie.ended())

    asyncio.run(outlive())

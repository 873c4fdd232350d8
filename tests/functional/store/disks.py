"""Looks at, and meddles with, what storage nodes keep."""

import asyncio
import random
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from sheepgroup.client.runner import run
from sheepgroup.testing import needs
from sheepgroup.testing.cluster import wait_until

LARGE = 700_000


def contents(name, size=1000):
    return random.Random(name).randbytes(size)


def sample(name, small=40, large=4):
    objects = {f"{name}/small {n}": contents(f"{name}{n}") for n in range(small)}
    return objects | {f"{name}/large {n}": contents(f"{name}-{n}", LARGE) for n in range(large)}


def put_all(store, objects):
    async def together():
        await asyncio.gather(*(store.inner.put(key, data) for key, data in objects.items()))

    run(together())
    return objects


def read_all(store):
    return {info.key: store.get(info.key) for info in store.list()}


def served(cluster, store):
    """The health of the store, once it has peered in the cluster's present term."""
    term = cluster.wait_running().info().term
    return wait_until(
        lambda: (h := store.health()).term >= term and not h.peering and h, "the shards to peer"
    )


def recovered(cluster, store):
    return wait_until(lambda: not (h := served(cluster, store)).recovering and h, "recovery to end")


def folder(cluster, number):
    """As the node sees it, which may be on a mount of its own."""
    node = cluster[number]
    return (
        Path(f"/proc/{node.pid}/root{node.dir}/store") if node.prefix and node.alive else node.dir / "store"
    )


def files(cluster, number):
    return sorted(folder(cluster, number).glob("files/*/*"))


def query(cluster, number, statement, *parameters):
    """The node must be stopped."""
    with closing(sqlite3.connect(folder(cluster, number) / "store.db")) as database, database:
        return database.execute(statement, parameters).fetchall()


def flip_a_byte(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)
        file.seek(offset)
        file.write(bytes([byte[0] ^ 1]))


def give_small_disk(cluster, number, size="64m"):
    """The mount is the node's alone, and goes with it."""
    needs.root()
    node = cluster[number]
    node.dir.mkdir()
    script = 'mount -t tmpfs -o size="$1",mode=700 none "$2" && shift 2 && exec "$@"'
    node.prefix = ["unshare", "--mount", "sh", "-c", script, "sh", size, node.dir]


def fill_disk(cluster, number, leaving=0):
    junk = folder(cluster, number) / "junk"
    with junk.open("wb", buffering=0) as file:
        with pytest.raises(OSError, match="No space"):
            while True:
                file.write(bytes(1 << 20))
        file.truncate(file.tell() - leaving)
    return junk

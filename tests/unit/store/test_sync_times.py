"""`slowest_sync_s` counts each kind of sync that a client waits for."""

import asyncio
import os
import threading
from contextlib import closing
from types import SimpleNamespace

import pytest

from sheepgroup.store import sync_times
from sheepgroup.store.disk import Disk
from sheepgroup.store.options import StoreOptions
from sheepgroup.store.transfers import Transfers
from tests.unit.store.test_disk import save, write_file


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100)
    monkeypatch.setattr(sync_times, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.fixture
def disk(tmp_path, clock):
    with closing(Disk(tmp_path / "store", StoreOptions())) as disk:
        yield disk


def upload(disk):
    async def blocks():
        yield b"", 0

    return Transfers(disk, StoreOptions(), lambda _: None, lambda: None).receive(bytes(16), blocks(), 0)


@pytest.mark.parametrize("slow", ["incoming/", "files/00", "files", "store.term"])
def test_a_slow_sync_of_a_file_or_folder_is_reported_for_ten_seconds(disk, clock, slow, monkeypatch):
    def sync(descriptor):
        path = os.readlink(f"/proc/self/fd/{descriptor}")
        clock.now += 3 * (slow in path if slow.endswith("/") else path.endswith(slow))

    monkeypatch.setattr(os, "fsync", sync)
    monkeypatch.setattr(os, "fdatasync", sync)
    disk.enter(1, 1, 0)
    asyncio.run(upload(disk))
    assert disk.status().slowest_sync_s == 3
    clock.now += 11
    assert disk.status().slowest_sync_s == 0


def test_a_slow_sync_of_a_deleted_file_is_reported(disk, clock, monkeypatch):
    with closing(write_file(disk, b"x")) as writer:
        disk.files.place(writer, bytes(16))
    monkeypatch.setattr(os, "fsync", lambda _: setattr(clock, "now", clock.now + 3))
    os.close(*disk.files.unlink([bytes(16)])[1])
    assert disk.status().slowest_sync_s == 3


@pytest.mark.parametrize("slow", ["COMMIT", "PRAGMA wal_checkpoint"])
def test_a_slow_commit_or_checkpoint_is_reported(disk, clock, slow):
    disk._database.set_trace_callback(lambda sql: setattr(clock, "now", clock.now + 3 * sql.startswith(slow)))
    disk.handle([save(f"key {number}", bytes(60_000), number + 1) for number in range(150)])
    assert disk.status().slowest_sync_s == 3


def test_an_upload_whose_sync_has_not_ended_is_reported_for_as_long_as_it_lasts(disk, clock, monkeypatch):
    began, may_end = threading.Event(), threading.Event()
    monkeypatch.setattr(os, "fdatasync", lambda _: (began.set(), may_end.wait(30)))

    async def watch():
        uploading, seen = asyncio.create_task(upload(disk)), []
        await asyncio.to_thread(began.wait, 30)
        for seconds in (2, 20):
            clock.now += seconds
            seen.append(disk.status().slowest_sync_s)
        may_end.set()
        await uploading
        return seen

    assert asyncio.run(watch()) == [2, 22]

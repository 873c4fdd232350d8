import asyncio
import shutil
from contextlib import closing

import pytest

from sheepgroup.store import anchor
from sheepgroup.store.anchor import Anchor
from sheepgroup.store.core import vouching
from sheepgroup.store.disk import DATABASE, Disk
from sheepgroup.store.options import StoreOptions
from sheepgroup.store.shelf import Label


def opened(folder, reserve_bytes=0):
    return closing(Disk(folder, StoreOptions(reserve_bytes=reserve_bytes)))


def holds(folder):
    with opened(folder) as disk:
        return Anchor(disk).holds()


@pytest.fixture
def store(tmp_path):
    with opened(tmp_path / "store") as disk:
        Anchor(disk).renew()
    return disk.folder


def test_a_store_that_was_reopened_or_renamed_is_no_copy(store, tmp_path):
    assert holds(store) and holds(store.rename(tmp_path / "renamed"))


def test_a_copy_is_told_though_it_keeps_every_time_that_can_be_set(store, tmp_path):
    assert not holds(shutil.copytree(store, tmp_path / "copy"))


def test_a_database_that_was_put_back_alone_is_told(store, tmp_path):
    shutil.copy2(store / DATABASE, tmp_path / "backup")
    (tmp_path / "backup").rename(store / DATABASE)
    assert not holds(store)


def test_deleting_the_anchor_marks_a_snapshot_as_a_copy(store):
    (file,) = store.glob("anchor-*")
    file.unlink()
    assert not holds(store)


def test_a_running_store_outdates_its_backups(store, monkeypatch):
    monkeypatch.setattr(anchor, "_RENEW_EVERY_S", 0)
    backup, (first,) = (store / DATABASE).read_bytes(), store.glob("anchor-*")

    async def run_until_renewed(disk):
        renewing = asyncio.create_task(Anchor(disk).keep_fresh(asyncio.Future()))
        while first.exists() and not renewing.done():
            await asyncio.sleep(0)
        renewing.cancel()

    with opened(store) as disk:
        asyncio.run(run_until_renewed(disk))
    assert holds(store)
    (store / DATABASE).write_bytes(backup)
    assert not holds(store)


def test_a_store_that_is_down_to_its_reserve_is_still_anchored_at_a_start_or_stop(store, tmp_path):
    with opened(moved := shutil.copytree(store, tmp_path / "moved"), reserve_bytes=1 << 62) as disk:
        Anchor(disk).renew()
    assert holds(moved)


def test_a_renewal_may_overtake_one_that_is_under_way(store):
    with opened(store) as disk:
        slow = Anchor(disk)
        file = slow._make()
        Anchor(disk).renew()
        slow._adopt(file)
    assert holds(store)


def test_a_store_that_looks_copied_at_each_start_keeps_a_short_label_and_all_its_doubts():
    label, terms = Label("node"), range(2, 600, 2)
    for term in terms:
        label.fence = term
        label = vouching.at_start(label, "node", term, term, copied=True)
    assert len(label.doubted) <= 16
    doubted = {term for first, last in label.doubted for term in range(first, last + 1)}
    assert doubted.issuperset(terms) and terms[-1] - 1 not in doubted

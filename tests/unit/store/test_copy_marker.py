import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from sheepgroup.store.copy_marker import CopyMarker
from sheepgroup.store.core import doubts
from sheepgroup.store.disk import DATABASE, Disk
from sheepgroup.store.index import Superblock
from sheepgroup.store.messages import term_in
from sheepgroup.store.options import StoreOptions


def opened(folder, reserve_bytes=0):
    return closing(Disk(folder, StoreOptions(reserve_bytes=reserve_bytes)))


def is_original(folder):
    with opened(folder) as disk:
        return CopyMarker(disk).is_original()


@pytest.fixture
def store(tmp_path):
    with opened(tmp_path / "store") as disk:
        CopyMarker(disk).renew()
    return disk.folder


def test_a_store_that_was_reopened_or_renamed_is_no_copy(store, tmp_path):
    assert is_original(store) and is_original(store.rename(tmp_path / "renamed"))


def test_a_copy_is_told_though_it_keeps_every_time_that_can_be_set(store, tmp_path):
    assert not is_original(shutil.copytree(store, tmp_path / "copy"))


def test_a_database_that_was_put_back_alone_is_told(store, tmp_path):
    shutil.copy2(store / DATABASE, tmp_path / "backup")
    (tmp_path / "backup").rename(store / DATABASE)
    assert not is_original(store)


def test_a_store_without_its_marker_counts_as_a_copy(store):
    (file,) = store.glob("anchor-*")
    file.unlink()
    assert not is_original(store)


def test_a_renewal_outdates_the_backups(store):
    backup = (store / DATABASE).read_bytes()
    with opened(store) as disk:
        CopyMarker(disk).renew()
    assert is_original(store)
    (store / DATABASE).write_bytes(backup)
    assert not is_original(store)


def test_a_store_that_is_down_to_its_reserve_is_still_marked_at_a_start_or_stop(store, tmp_path):
    with opened(moved := shutil.copytree(store, tmp_path / "moved"), reserve_bytes=1 << 62) as disk:
        CopyMarker(disk).renew()
    assert is_original(moved)


def test_a_store_that_looks_copied_at_each_start_keeps_a_short_superblock_and_all_its_doubts():
    superblock, terms = Superblock("node"), range(2, 600, 2)
    for term in terms:
        superblock.fence, superblock.stopped_cleanly = term, True
        superblock = doubts.at_start(superblock, "node", term, term, (), copied=True)
        superblock.copied = tuple((first, min(last, term)) for first, last in superblock.copied)
    assert len(superblock.copied) <= 16
    doubted = {term for first, last in superblock.copied for term in range(first, last + 1)}
    assert doubted.issuperset(terms) and terms[-1] - 1 not in doubted


def format_of(folder):
    with closing(sqlite3.connect(folder / DATABASE)) as database:
        return database.execute("PRAGMA user_version").fetchone()[0]


def test_format_1_counts_as_not_stopped_cleanly_and_is_migrated_in_its_first_new_term(tmp_path):
    stored = Path(__file__).parents[2] / "functional/stored/format-1/store"
    with opened(folder := shutil.copytree(stored, tmp_path / "store")) as disk:
        old, term = disk.index.superblock, term_in(disk.index.superblock.fence)
        disk.save_superblock(doubts.at_start(old, old.node, term, old.fence, (), copied=False))
    assert format_of(folder) == 1
    with opened(folder) as disk:
        disk.enter(old.fence + 2, term + 2, 0)
        assert disk.index.superblock.interrupted == ((term, term + 1),)
    assert format_of(folder) == 2

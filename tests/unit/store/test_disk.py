import os
import random
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from zlib import crc32

import pytest

from sheepgroup.errors import Damaged, SheepgroupError
from sheepgroup.store.disk import Disk, marked_fence
from sheepgroup.store.files import Reader
from sheepgroup.store.messages import (
    Lookup,
    Query,
    ReplicaSet,
    Row,
    Save,
    SaveHistories,
    ScanPrefix,
    ScanShard,
    ScanTombstones,
    ShardHistory,
    make_fence,
    make_stamp,
)
from sheepgroup.store.options import StoreOptions
from sheepgroup.store_protocol import BLOCK_BYTES
from tests.functional.store.disks import flip_a_byte


def opened(folder):
    return closing(Disk(folder / "store", StoreOptions()))


def edit(folder, statement):
    with closing(sqlite3.connect(folder / "store" / "store.db")) as database, database:
        database.execute(statement)


def save(key, data, count=1):
    stamp = make_stamp(1, count)
    return Save(Row(key, stamp, stamp, False, len(data), crc32(data), b"", 0, (), b""), data)


def write_file(disk, data):
    writer, blocks, checksum = disk.files.create(), [], 0
    for start in range(0, len(data), BLOCK_BYTES):
        blocks.append((block := data[start : start + BLOCK_BYTES], checksum := crc32(block, checksum)))
    writer.write(blocks)
    return writer


def test_a_batch_is_answered_only_after_one_synced_commit(tmp_path):
    with opened(tmp_path) as disk:
        statements = []
        disk._database.set_trace_callback(statements.append)
        disk.handle([save(f"key {number}", b"x", number + 1) for number in range(50)])
        statements = [each for each in statements if not each.startswith("PRAGMA")]
        assert statements.count("COMMIT") == 1 and statements[-1] == "COMMIT"
        assert disk._database.execute("PRAGMA synchronous").fetchone() == (2,)


def test_an_older_write_never_replaces_a_newer_one(tmp_path):
    with opened(tmp_path) as disk:
        *_, found = disk.handle([save("key", b"new", 2), save("key", b"old", 1), Lookup("key", True)])
    assert found.data == b"new"


def test_no_request_reads_more_of_the_database_as_it_grows(tmp_path):
    def steps():
        count = []
        disk._database.set_progress_handler(lambda: count.append(1), 1)
        disk.handle(
            [
                Query((1,)),
                ScanPrefix("key", "", 5, (1,)),
                ScanShard(1, "", 2),
                ScanTombstones(1, 5),
                Lookup("k"),
            ]
        )
        disk.sweep()
        disk._database.set_progress_handler(None, 1)
        return len(count)

    with opened(tmp_path) as disk:
        disk.handle([save(f"key {number}", b"", number + 1) for number in range(2000)])
        few = steps()
        disk.handle([save(f"key {number}", b"", number + 1) for number in range(2000, 10_000)])
        assert steps() <= few * 1.2


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("PRAGMA user_version = 3", "has format 3"),
        ("PRAGMA application_id = 7", "not the database of a Sheepgroup store"),
        ("UPDATE tallies SET record = x'00000000ff'", "does not match its checksum"),
    ],
)
def test_a_database_that_is_newer_foreign_or_damaged_is_refused(tmp_path, statement, words):
    with opened(tmp_path) as disk:
        disk.handle([save("key", b"x")])
    edit(tmp_path, statement)
    with pytest.raises(SheepgroupError, match=words):
        opened(tmp_path)


def test_a_store_is_opened_by_one_process_at_a_time(tmp_path):
    with opened(tmp_path), pytest.raises(SheepgroupError, match="another storage node"):
        opened(tmp_path)


def test_a_damaged_row_is_a_failed_disk_and_not_an_answer(tmp_path):
    with opened(tmp_path) as disk:
        disk.handle([save("key", b"x")])
    edit(tmp_path, "UPDATE objects SET key = 'other'")
    with opened(tmp_path) as disk, pytest.raises(Damaged):
        disk.handle([Lookup("other")])


def test_files_that_a_crash_left_without_a_row_are_removed(tmp_path):
    with opened(tmp_path) as disk:
        write_file(disk, b"half")
        disk.change(lambda: disk.index.add_file(bytes(16)))
        disk.files.place(write_file(disk, b"whole"), bytes(16))
    with opened(tmp_path) as disk:
        for descriptor in disk.sweep():
            os.close(descriptor)
        assert not [
            *disk.folder.glob("files/*/*"),
            *disk.folder.glob("incoming/*"),
            *disk.index.orphan_files(9),
        ]


def test_files_whose_database_is_gone_are_set_aside(tmp_path):
    with opened(tmp_path) as disk:
        disk.files.place(write_file(disk, b"whole"), bytes(16))
    (tmp_path / "store" / "store.db").unlink()
    with opened(tmp_path) as disk:
        assert len(list(disk.folder.glob("without-database-*/files/*/*"))) == 1


def test_no_flipped_byte_of_a_file_is_served(tmp_path):
    chance = random.Random(1)
    data = chance.randbytes(2 * BLOCK_BYTES + 10)
    with opened(tmp_path) as disk:
        path = write_file(disk, data).path
        good = path.read_bytes()
        for offset in (0, BLOCK_BYTES, BLOCK_BYTES + 4, len(good) - 1, *chance.sample(range(len(good)), 10)):
            path.write_bytes(good[:offset] + bytes([good[offset] ^ 4]) + good[offset + 1 :])
            with closing(Reader(path, len(data), crc32(data))) as reader, pytest.raises(Damaged):
                reader.read(min(offset // (BLOCK_BYTES + 4), 2), 1)


def test_a_start_forced_from_an_older_log_brings_histories_back_within_it(tmp_path):
    with opened(tmp_path) as disk:
        disk.handle([SaveHistories({0: ShardHistory(9, ("a",), 9, (ReplicaSet(9, ("a",)),))})])
        disk.change(lambda: disk.replica.enter(make_fence(1, 5), 5, 0))
        assert disk.index.histories[0] == ShardHistory(4, ("a",), 4, (ReplicaSet(4, ("a",)),))


def test_a_report_made_while_old_data_is_set_aside_does_not_call_the_disk_failed(tmp_path, monkeypatch):
    with opened(tmp_path) as disk, ThreadPoolExecutor(1) as pool:
        disk.handle([save("key", b"x", 1)])
        reopen, reports = disk._open, []

        def report_and_reopen():
            reports.append(pool.submit(disk.report))
            wait(reports, timeout=0.2)  # A report that rightly waits its turn gives no sign.
            reopen()

        monkeypatch.setattr(disk, "_open", report_and_reopen)
        disk.give_up(2)
        assert reports[0].result().used_bytes == 0


def crashed_store(folder):
    """Returns the write-ahead log of a store that was not closed, and where its last commit begins."""
    wal = folder / "store" / "store.db-wal"
    with opened(folder) as disk:
        disk.handle([save("first", bytes(9000), 1)])
        last_commit = wal.stat().st_size
        disk.handle([save(f"last {number}", bytes(60_000), number + 2) for number in range(5)])
        shutil.copytree(wal.parent, folder / "crashed")
    shutil.copytree(folder / "crashed", wal.parent, dirs_exist_ok=True)
    return wal, last_commit


def test_damage_before_the_last_commit_of_the_write_ahead_log_is_refused(tmp_path):
    wal, last_commit = crashed_store(tmp_path)
    for offset in (0, 9, 17, 25, 32, last_commit - 1, *random.Random(1).sample(range(last_commit), 9)):
        flip_a_byte(wal, offset)
        with pytest.raises(SheepgroupError, match="wal is damaged"):
            opened(tmp_path)
        flip_a_byte(wal, offset)


def test_a_last_commit_that_lacks_any_sector_is_only_torn(tmp_path):
    wal, last_commit = crashed_store(tmp_path)
    last_clean = wal.read_bytes()
    frames = range(last_commit, len(last_clean), 4120)
    straddling = next(frame for frame in frames if frame % 512 == 504)
    for offset in (straddling, frames[1], frames[-2], frames[-1], len(last_clean) - 600):
        shutil.copytree(tmp_path / "crashed", wal.parent, dirs_exist_ok=True)
        sector = offset - offset % 512
        wal.write_bytes(last_clean[:sector] + b"\xff" * 512 + last_clean[sector + 512 :])
        with opened(tmp_path) as disk:
            found = disk.handle([Lookup("first"), Lookup("last 0")])
            assert [bool(each.row) for each in found] == [True, False]


def enter(folder, fence):
    with opened(folder) as disk:
        disk.index.superblock.node = "a" * 32
        disk.enter(fence, fence, 0)


def test_a_rotten_byte_of_the_terms_file_never_passes_for_another_term(tmp_path):
    enter(tmp_path, 5)
    path = tmp_path / "store.term"
    for offset in range(path.stat().st_size):
        flip_a_byte(path, offset)
        assert marked_fence(tmp_path / "store", "a" * 32) in (0, 5)
        flip_a_byte(path, offset)
    assert marked_fence(tmp_path / "store", "a" * 32) == 5


def test_the_terms_file_remembers_when_a_store_went_missing(tmp_path):
    enter(tmp_path, 5)
    (tmp_path / "store").rename(tmp_path / "away")
    for fence in (6, 7):
        enter(tmp_path, fence)
    shutil.rmtree(tmp_path / "store")
    (tmp_path / "away").rename(tmp_path / "store")
    with opened(tmp_path) as disk:
        assert (disk.marked_fence(), disk.store_missing_at()) == (7, (5, 7))

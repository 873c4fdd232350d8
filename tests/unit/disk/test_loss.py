"""Nothing that a node has acknowledged goes missing in silence: not by damage, a mend or a reset."""

from contextlib import suppress
from pathlib import Path

import pytest
from msgspec.structs import replace

from sheepgroup.disk import directory, mend
from sheepgroup.disk.mend import mend_log
from sheepgroup.disk.rebuild import rebuild_log
from sheepgroup.errors import Damaged, WrongState
from sheepgroup.group.log import LogWrite, mark_served
from sheepgroup.group.records import Branch, Entry, Member, Record, Start


class Node:
    """A directory with three served records and a fourth that is only acknowledged."""

    def __init__(self, folder):
        self.folder, self.path = folder, folder / directory.LOG_FILE
        self.records, self.starts = [], []
        with directory.open_node(folder, "n0") as (identity, log):
            members, parent = (Member(identity.id, "n0", "", 1, "", ""),), b""
            for term in range(1, 5):
                entry = Entry.of(
                    Record(term, 1, parent, (Branch(1, "c"),), 1, members, 0, Start.NONE, "", (), 3)
                )
                self.starts.append(self.path.stat().st_size)
                log.commit(log.store(LogWrite(term, [entry], term - 1, 0)))
                if term < 4:
                    log.commit(log.store(mark_served(log, term)))
                self.records.append(entry.raw)
                parent = entry.hash

    def lose_tail_file(self):
        (self.folder / directory.TAIL_FILE).unlink()

    def zero(self, start, end=None):
        data = bytearray(self.path.read_bytes())
        data[start:end] = bytes(len(data[start:end]))
        self.path.write_bytes(data)


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path / "n0")


def test_several_zeroed_records_do_not_pass_for_one_torn_one(node):
    node.zero(node.starts[2] + 5)
    with pytest.raises(Damaged):
        directory.read_log(node.folder)


@pytest.mark.parametrize("into", [0, 5, 60])
def test_a_log_that_has_lost_more_than_its_last_record_is_damaged(node, into):
    node.path.write_bytes(node.path.read_bytes()[: node.starts[2] + into])
    with pytest.raises(Damaged):
        directory.read_log(node.folder)


def test_a_log_that_is_cut_to_any_length_opens_whole_or_is_damaged(node):
    sound, outcomes = node.path.read_bytes(), []
    for size in range(len(sound)):
        node.path.write_bytes(sound[:size])
        with suppress(Damaged):
            log = directory.read_log(node.folder)
            assert ([entry.raw for entry in log.entries()], log.served_term) == (node.records, 3)
            outcomes.append(size)
    assert outcomes == list(range(node.starts[3], len(sound)))
    with directory.open_node(node.folder, None):
        assert node.path.read_bytes() == sound


def test_a_mend_of_a_lost_log_keeps_all_that_the_tail_file_proves(node):
    node.path.unlink()
    mend_log(node.folder, node.records[:3])
    log = directory.read_log(node.folder)
    assert ([entry.raw for entry in log.entries()], log.served_term, log.lost_term) == (node.records, 3, 0)


@pytest.mark.parametrize(("store_term", "lost_term"), [(0, 5), (4, 5), (5, 0)])
def test_a_mend_does_not_hide_that_the_directory_went_back_in_time(node, store_term, lost_term):
    last = Entry(node.records[3])
    records = [*node.records, Entry.of(replace(last.record, term=5, parent=last.hash)).raw]
    node.zero(node.starts[0] + 50, node.starts[0] + 60)
    with pytest.raises(WrongState, match="running node"):
        mend_log(node.folder, records, store_term=store_term)
    mend_log(node.folder, records, source_is_latest=True, store_term=store_term)
    assert directory.read_log(node.folder).lost_term == lost_term


def test_a_mend_that_is_interrupted_before_the_old_tail_file_has_gone_can_be_run_again(node, monkeypatch):
    node.path.unlink()
    with monkeypatch.context() as patch:
        patch.setattr(mend.Path, "unlink", lambda *_, missing_ok: None)
        mend_log(node.folder, node.records[:3])
    with pytest.raises(Damaged):
        directory.read_log(node.folder)
    mend_log(node.folder, node.records[:3])
    assert [entry.raw for entry in directory.read_log(node.folder).entries()] == node.records


def test_a_mend_keeps_a_record_that_was_acknowledged_but_not_served(node):
    node.zero(node.starts[0] + 50, node.starts[0] + 60)
    mend_log(node.folder, node.records[:3])
    log = directory.read_log(node.folder)
    assert ([entry.raw for entry in log.entries()], log.served_term) == (node.records, 3)


def test_a_mend_refuses_a_source_that_is_behind(node):
    node.zero(node.starts[0] + 50, node.starts[0] + 60)
    with pytest.raises(WrongState, match="ran later"):
        mend_log(node.folder, node.records[:2], source_is_latest=True)


@pytest.mark.parametrize("harm", [lambda node: node.path.unlink(), lambda node: node.zero(node.starts[1])])
def test_a_log_whose_end_is_unknown_is_mended_only_from_the_latest_history(node, harm):
    harm(node)
    node.lose_tail_file()
    with pytest.raises(WrongState, match="running node"):
        mend_log(node.folder, node.records[:2])
    mend_log(node.folder, node.records, source_is_latest=True)
    assert directory.read_log(node.folder).served_term == 4


def test_a_rebuild_after_damage_anywhere_keeps_what_is_sound_and_goes_on_above_it(node):
    sound = node.path.read_bytes()
    for start in range(0, node.starts[3], 23):
        node.path.write_bytes(sound[:start] + b"\xee" * 30 + sound[start + 30 :])
        with suppress(Damaged):
            assert directory.read_log(node.folder).served_term == 3  # Damage to the end looks torn.
            continue
        last = rebuild_log(node.folder, "me", force=True).last
        log = directory.read_log(node.folder)
        log.verify()
        whole = sum(end <= start for end in node.starts[1:])
        assert [entry.raw for entry in log.entries(1, whole)] == node.records[:whole]
        assert last.term == log.served_term > 3 and last.forced_starts


@pytest.mark.parametrize("harm", [lambda node: node.path.unlink(), lambda node: node.zero(node.starts[1])])
def test_a_rebuild_of_a_log_whose_end_is_unknown_needs_force_and_passes_what_is_known(node, harm):
    harm(node)
    node.lose_tail_file()
    with pytest.raises(WrongState, match="--force"):
        rebuild_log(node.folder, "me")
    last = rebuild_log(node.folder, "me", force=True, known_term=9, known_forced_starts=4).last
    assert last.term > 9 and last.forced_starts > 4


def test_a_void_proposal_does_not_prove_that_the_node_ran_alone(node):
    void, start = Entry(node.records[3]).record, node.path.stat().st_size
    active = replace(void, members=(*void.members, Member("other", "n1", "", 1, "", "")))
    with directory.open_node(node.folder, None) as (_, log):
        log.commit(log.store(LogWrite(4, [Entry.of(active)], 3, 0)))
        log.commit(log.store(mark_served(log, 4)))
    node.zero(start, start + 10)
    with pytest.raises(WrongState, match="--force"):
        rebuild_log(node.folder, "me")


@pytest.mark.parametrize("moves", [1, 2])
def test_an_interrupted_reset_can_only_be_finished(node, monkeypatch, moves):
    (node.folder / directory.STORE_FOLDER).mkdir()
    rename, moved = Path.rename, []

    def rename_until_interrupted(path, target):
        if len(moved) == moves:
            raise KeyboardInterrupt
        moved.append(rename(path, target))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", rename_until_interrupted)
        directory.reset_node(node.folder)
    with pytest.raises(Damaged, match="node reset"):
        mend_log(node.folder, node.records, source_is_latest=True)
    directory.reset_node(node.folder)
    with directory.open_node(node.folder, None) as (_, log):
        assert log.last_term == 0

"""Orders of events that a random schedule is unlikely to find, on simulated hosts."""

import sqlite3
from zlib import crc32

import pytest

from sheepgroup.errors import WrongState
from sheepgroup.group.health import loss_without
from sheepgroup.store.core.writes import Write
from sheepgroup.store.messages import Failure, Lookup, Refusal
from sheepgroup.store.options import StoreOptions
from simulators.store.checks import placement_error
from simulators.store.cluster import Cluster
from simulators.store.host import Environment
from simulators.world import World


def started(hosts, copies):
    """With one shard, and the hosts in the order of its replicas."""
    cluster = Cluster(Environment(World(1), StoreOptions(tombstone_s=0), shards=1), hosts, copies)
    change(cluster, cluster.hosts)
    return cluster, [cluster.env.hosts[node] for node in cluster.env.log[-1].layout.replicas(0)]


def change(cluster, members):
    cluster.new_term(members)
    cluster.world.run(1)


def ask(cluster, start):
    primary, answers = cluster.env.hosts[cluster.env.log[-1].layout.primaries[0]], []
    primary.guard(lambda: start(primary.router, primary.router.fence, answers.append))()
    cluster.world.run(2, lambda: answers)
    return answers[0]


def request(data, **fields):
    return Write("key", data, data=data, size=len(data), crc32=crc32(data), **fields)


def write(cluster, data, **fields):
    return ask(cluster, lambda router, fence, respond: router.write(fence, request(data, **fields), respond))


def read(cluster):
    answer = ask(cluster, lambda router, fence, respond: router.get(fence, "key", True, respond))
    return answer.failure if isinstance(answer, Refusal) else answer.data


@pytest.mark.parametrize("before", [b"acknowledged", Failure.NOT_FOUND])
def test_a_put_that_full_disks_refused_is_undone_and_costs_no_copy(before):
    cluster, (first, *others) = started(3, 3)
    write(cluster, b"acknowledged")
    if before == Failure.NOT_FOUND:
        write(cluster, b"delete", delete=True)
    for host in others:
        host.disk.space.full = True
    refusal = write(cluster, b"refused")
    assert refusal.failure == Failure.UNAVAILABLE and "full. The write may or may not" in refusal.reason
    assert first.disk.index.find("key").row.size == len(b"refused")
    assert read(cluster) == before
    first.crash()
    change(cluster, others)
    assert read(cluster) == before


def test_a_snapshot_from_the_same_term_does_not_bring_a_deleted_object_back():
    cluster, (first, *_) = started(3, 3)
    write(cluster, b"old")
    first.disk.database.backup(snapshot := sqlite3.connect(":memory:"))
    write(cluster, b"delete", delete=True)
    cluster.world.run(1)
    assert not first.disk.index.find("key"), "the tombstone is collected"
    snapshot.backup(first.disk.database)
    first.crash()
    change(cluster, cluster.hosts)
    assert read(cluster) == Failure.NOT_FOUND and not placement_error(cluster)


def test_a_snapshot_from_the_same_term_does_not_undo_a_later_put():
    cluster, (first, *_) = started(3, 3)
    write(cluster, b"old")
    write(cluster, b"delete", delete=True)
    cluster.world.run(1)
    first.disk.database.backup(snapshot := sqlite3.connect(":memory:"))
    write(cluster, b"new")
    snapshot.backup(first.disk.database)
    first.crash()
    change(cluster, cluster.hosts)
    assert read(cluster) == b"new"


def test_the_only_copy_is_shown_as_lost_though_an_emptied_node_shares_its_set():
    cluster, (emptied, away) = started(2, 2)
    write(cluster, b"value")
    emptied.crash()
    emptied.disk.load()
    change(cluster, [emptied])
    assert cluster.health(away.id).counts["lost"] == 1


def test_many_retries_on_one_key_after_a_failover_are_each_applied_once():
    cluster, (first, *others) = started(3, 3)
    write(cluster, b"before")
    clock = first.router.term_state.primary.clock
    first.crash()
    change(cluster, others)
    versions = [write(cluster, b"%d" % number, retry_after=clock).version for number in range(40)]
    assert versions == [write(cluster, b"%d" % number, retry_after=clock).version for number in range(40)]

    change(cluster, others)
    assert write(cluster, b"0", retry_after=clock).failure == Failure.UNAVAILABLE
    assert read(cluster) == b"39"


def test_a_shard_is_served_again_after_thousands_of_terms_without_its_node():
    cluster, (holder,) = started(2, 1)
    write(cluster, b"value")
    others = [host for host in cluster.hosts if host is not holder]
    for _ in range(2000):
        cluster.new_term(others)
        cluster.world.run(0.02)
    assert read(cluster) == Failure.UNAVAILABLE
    change(cluster, [holder])
    assert read(cluster) == b"value"


def test_a_failed_put_whose_only_copy_is_damaged_gives_way_to_the_acknowledged_one():
    cluster, (first, *others) = started(3, 3)
    write(cluster, b"acknowledged")
    first.guard(first.router.write)(first.router.fence, request(b"unfinished"), lambda _: None)
    cluster.env.cut_off = {first.id}
    cluster.world.run(1, lambda: first.disk.index.find("key").row.size == len(b"unfinished"))
    assert first.disk.index.find("key").row.size == len(b"unfinished")
    first.disk.database.execute("UPDATE bodies SET data = x'00'")
    first.disk.database.commit()
    first.crash()
    cluster.env.cut_off = set()
    change(cluster, [first, *others])
    assert read(cluster) == b"acknowledged"


def test_a_conditional_put_does_not_slip_past_a_failed_one_that_another_replica_has():
    cluster, (first, second) = started(2, 2)
    version = write(cluster, b"0").version
    first.disk.space.full = True

    def failed(_):
        first.disk.space.full, second.disk.space.full = False, True
        first.router.write(first.router.fence, request(b"conditional", if_version=version), lambda _: None)

    first.guard(first.router.write)(first.router.fence, request(b"failed"), failed)
    cluster.world.run(1, lambda: first.disk.index.find("key").row.version != version)
    first.crash()
    second.disk.space.full = False
    change(cluster, [second])
    seen = read(cluster)
    change(cluster, [first, second])
    assert (seen, read(cluster)) != (b"failed", b"conditional")


def test_a_node_that_has_given_up_its_data_answers_no_more_in_its_old_term():
    cluster, (first, second) = started(3, 2)
    write(cluster, b"value")
    others, old = [host for host in cluster.hosts if host not in (first, second)], first.router.fence
    cluster.new_term(others, removed=(first.id,))
    cluster.new_term([*others, first])
    cluster.world.run(1, lambda: not first.disk.index.find("key"))
    answers = []
    first.guard(first.router.write)(old, request(b"other", if_version=b""), answers.append)
    first.guard(first.router.receive)(old, Lookup("key"), answers.append)
    cluster.world.run(2)
    assert [type(answer) for answer in answers] == [Refusal, Refusal]


@pytest.mark.parametrize("rolled_back", [0, 1])
def test_a_node_that_was_moved_still_corrects_a_snapshot(rolled_back):
    cluster, hosts = started(2, 2)
    write(cluster, b"old")
    snapshot = hosts[rolled_back].back_up()
    write(cluster, b"new")
    for host in hosts:
        host.crash()
    hosts[rolled_back].restore(snapshot)
    hosts[1 - rolled_back].disk.copied = True
    change(cluster, hosts)
    assert read(cluster) == b"new"


@pytest.mark.parametrize("copied", [(True, False), (True, True), (False, False)])
def test_a_backup_does_not_bring_back_what_a_former_replica_knows_to_be_deleted(copied):
    cluster, hosts = started(2, 2)
    write(cluster, b"old")
    backup = hosts[0].back_up()
    write(cluster, b"delete", delete=True)
    cluster.world.run(1)
    for host in hosts:
        host.crash()
    hosts[0].restore(backup)
    hosts[0].disk.copied, hosts[1].disk.copied = copied
    hosts[1].weight = 0
    change(cluster, hosts)
    assert read(cluster) == Failure.NOT_FOUND


@pytest.mark.parametrize("both_copied", [False, True])
def test_a_put_that_a_backup_lacks_is_not_taken_for_a_failed_one(both_copied):
    cluster, (restored, other) = started(2, 2)
    write(cluster, b"old")
    backup = restored.back_up()
    write(cluster, b"new")
    restored.crash()
    other.crash()
    restored.restore(backup)
    restored.disk.copied, other.disk.copied, restored.disk.space.full = True, both_copied, True
    change(cluster, cluster.hosts)
    assert read(cluster) == b"new"


def test_a_retry_that_meets_a_full_disk_is_not_reported_as_unapplied():
    cluster, (first, *_) = started(3, 3)
    first.disk.space.full = True
    assert write(cluster, b"first attempt").failure == Failure.FULL
    clock = first.router.term_state.primary.clock
    assert write(cluster, b"retry", retry_after=clock).failure == Failure.UNAVAILABLE


def test_a_put_if_absent_does_not_overwrite_a_row_that_its_primary_cannot_find():
    cluster, (first, *_) = started(3, 3)
    write(cluster, b"value")
    first.disk.database.execute("UPDATE objects SET key = 'kez'")
    assert write(cluster, b"other", if_version=b"").failure == Failure.CONFLICT
    assert read(cluster) == b"value"


def test_a_store_that_has_lost_every_term_still_corrects_a_snapshot():
    cluster, (rolled_back, other) = started(2, 2)
    write(cluster, b"old")
    snapshot = rolled_back.back_up()
    write(cluster, b"new")
    rolled_back.crash()
    other.crash()
    rolled_back.restore(snapshot)
    other.stored_term = other.served_term = 0
    change(cluster, cluster.hosts)
    assert other.disk.index.superblock.lost_through and read(cluster) == b"new"


def test_a_copy_that_has_a_late_superblock_and_lacks_earlier_rows_is_mended():
    cluster, (torn, other) = started(3, 2)
    write(cluster, b"value")
    torn.crash()
    torn.disk.database.executescript("DELETE FROM objects; DELETE FROM bodies")
    torn.disk.copied = True
    change(cluster, cluster.hosts)
    assert torn.disk.index.find("key").row == other.disk.index.find("key").row


def test_a_store_that_is_put_back_is_not_trusted_for_what_another_served_in_its_place():
    cluster, (holder,) = started(2, 1)
    (other,) = [host for host in cluster.hosts if host is not holder]
    other.stop()
    store = other.back_up()
    other.disk.load()
    holder.weight = 0
    change(cluster, cluster.hosts)
    write(cluster, b"only in the other store")
    other.stop()
    other.restore(store, store_only=True)
    change(cluster, cluster.hosts)
    assert read(cluster) == Failure.UNAVAILABLE


@pytest.mark.parametrize("lost_terms", [1, 2])
def test_a_store_that_is_ahead_of_the_epoch_log_fails_and_says_why(lost_terms):
    cluster, (host,) = started(1, 1)
    for _ in range(lost_terms):
        change(cluster, [host])
    host.stop()
    del cluster.env.log[1:], cluster.env.epochs[1:]
    host.stored_term = host.served_term = 1
    with pytest.raises(WrongState, match=f"took part in term {1 + lost_terms}, .* has now begun term 2"):
        change(cluster, [host])


def test_a_stray_that_recovery_reads_from_still_holds_its_shard():
    cluster, (stray, _) = started(5, 2)
    write(cluster, b"value")
    stray.weight = 0
    change(cluster, [host for host in cluster.hosts if host is not stray])
    assert cluster.env.monitor.wait(700, lambda _: cluster.env.monitor.assessment.recovered)
    lost = tuple(cluster.env.log[-1].layout.replicas(0))
    others = [host for host in cluster.hosts if host is not stray and host.id not in lost]
    change(cluster, [cluster.env.hosts[lost[0]], *others])
    cluster.new_term([stray, *others], removed=lost)

    def holds(facts, shards):
        return (loss := loss_without(facts, stray.id)) and loss.held_shards == shards

    assert cluster.env.monitor.wait(1, lambda facts: holds(facts, 1))
    assert cluster.env.monitor.wait(1, lambda facts: holds(facts, 0))
    change(cluster, others)
    assert read(cluster) == b"value"

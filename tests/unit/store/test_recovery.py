"""The pace and the order of recovery, on simulated hosts and in virtual time."""

import pytest

from sheepgroup.store.core import primary
from sheepgroup.store.options import StoreOptions
from sheepgroup.store_protocol import shard_of
from simulators.store.checks import placement_error
from simulators.store.cluster import Cluster
from simulators.store.host import Environment
from simulators.world import World

SHARDS = 64
KEYS = [f"key {number}" for number in range(300)]


def filled(hosts, members, copies, **options):
    cluster = Cluster(Environment(World(1), StoreOptions(**options), SHARDS), hosts, copies)
    cluster.new_term(cluster.hosts[:members])
    cluster.world.run(0.1)
    for key in KEYS:
        cluster.clients.write(key)
    cluster.finish_operations()
    return cluster


def copies_of(cluster):
    return {key: sum(bool(host.disk.index.find(key)) for host in cluster.members) for key in KEYS}


def test_old_data_moves_when_the_grace_time_ends_however_many_terms_pass():
    cluster = filled(4, 4, 3, grace_s=100)
    for _ in range(9):
        cluster.new_term(cluster.hosts[:3])
        cluster.world.run(10)
    assert min(copies_of(cluster).values()) == 2 and 9 < cluster.health().grace_left_s < 11
    cluster.world.run(15)
    assert set(copies_of(cluster).values()) == {3}


def moved_while_away(cluster, seconds):
    """How many objects of the last host get another copy while it is no member."""
    before = copies_of(cluster)
    away = cluster.hosts[-1].disk.index
    cluster.new_term(cluster.hosts[:-1])
    cluster.world.run(seconds)
    return sum(copies == before[key] for key, copies in copies_of(cluster).items() if away.find(key))


@pytest.mark.parametrize("planted", [False, True])
def test_a_silent_node_that_is_soon_back_moves_no_old_data_with_two_copies(planted, monkeypatch):
    if planted:
        monkeypatch.setattr(primary, "SILENT_GRACE_S", 0)
    cluster = filled(3, 3, 2)
    moved = moved_while_away(cluster, 2)
    cluster.new_term(cluster.hosts[:-1])
    cluster.clients.write("new")
    cluster.world.run(2)
    assert all(host.disk.index.find("new") for host in cluster.members)
    cluster.new_term(cluster.hosts)
    cluster.world.run(10)
    assert not placement_error(cluster) and set(copies_of(cluster).values()) == {2}
    recovered = sum(host.router.recovery_totals.objects for host in cluster.hosts)
    assert (moved == 0 and recovered <= 1) != planted


@pytest.mark.parametrize(
    ("how", "grace_s", "seconds"), [("silent", 600, 6), ("silent", 0, 1), ("killed", 600, 1)]
)
def test_an_only_copy_waits_seconds_for_a_silent_node_and_not_at_all_for_a_killed_one(how, grace_s, seconds):
    cluster = filled(3, 3, 2, grace_s=grace_s)
    if how == "killed":
        cluster.hosts[-1].crash()
    assert moved_while_away(cluster, seconds) and set(copies_of(cluster).values()) == {2}


def test_data_with_the_fewest_copies_is_recovered_first():
    cluster = filled(5, 5, 3, grace_s=0, recovery_bytes_per_s=64 << 10)
    cluster.new_term(cluster.hosts[:3])
    before, layout = copies_of(cluster), cluster.env.log[-1].layout
    keys = [key for key in KEYS if layout.primaries[shard_of(key, SHARDS)] == cluster.hosts[0].id]
    finished = {}
    while len(finished) < len(keys):
        cluster.world.run(1)
        now = copies_of(cluster)
        finished = {key: cluster.world.now for key in keys if now[key] == 3} | finished

    def mean_time(copies):
        times = [finished[key] for key in keys if before[key] == copies]
        return sum(times) / len(times)

    assert mean_time(1) < 0.6 * mean_time(2)


def test_recovery_keeps_to_its_throttle_and_shows_what_is_left():
    cluster = filled(2, 1, 1, recovery_bytes_per_s=10 * (32 << 10))
    cluster.new_term(cluster.hosts)
    cluster.world.run(3)
    early = cluster.health()
    small_rows = "SELECT count(*) FROM objects WHERE body > 0"
    assert 20 <= cluster.hosts[1].disk.database.execute(small_rows).fetchone()[0] <= 32
    assert early.counts["recovering"] and early.counts["bytes_left"] and early.seconds_left
    cluster.world.run(30)
    assert not placement_error(cluster) and not cluster.health().counts["bytes_left"]

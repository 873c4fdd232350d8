import hashlib
import random
from collections import Counter

import pytest

from sheepgroup.rpc.group_pb2 import Epoch, Node
from sheepgroup.store.placement import Layout, StorageMember, moved_share
from sheepgroup.store_protocol import SHARDS, shard_of
from sheepgroup_drivers.zookeeper.membership import MAX_MEMBERS


def node_id(number):
    return hashlib.sha256(b"%d" % number).hexdigest()[:32]


def epoch(count, copies=3):
    return Epoch(
        copies=copies, members=[Node(id=node_id(n), store_address="h:1", weight=1) for n in range(count)]
    )


def copies_by_node(storage_members, copies):
    layout = Layout(storage_members, copies)
    return Counter(node for shard in range(SHARDS) for node in layout.replicas(shard))


@pytest.mark.parametrize("count", [3, 4, 9, 31])
def test_adding_one_node_to_n_moves_about_one_share_in_n_plus_one(count):
    assert moved_share(epoch(count), epoch(count + 1)) == pytest.approx(1 / (count + 1), rel=0.25)


def test_data_moves_only_to_the_node_that_was_added():
    storage_members = [StorageMember(node_id(n), "", 1) for n in range(8)]
    before, after = Layout(storage_members[:-1], 3), Layout(storage_members, 3)
    assert {n for s in range(SHARDS) for n in after.replicas(s) if n not in before.replicas(s)} == {
        storage_members[-1].id
    }


def test_shares_follow_the_weights():
    shares = copies_by_node([StorageMember(node_id(n), "", weight) for n, weight in enumerate((0, 1, 3))], 1)
    assert node_id(0) not in shares and shares[node_id(2)] / SHARDS == pytest.approx(0.75, abs=0.06)


def test_a_zone_has_one_copy_and_a_node_without_one_is_its_own():
    zones = {"a": "east", "b": "east", "c": "", "d": "", "east": ""}
    shares = copies_by_node([StorageMember(node, zone, 1) for node, zone in zones.items()], 5)
    assert shares["a"] + shares["b"] == shares["c"] == shares["d"] == shares["east"] == SHARDS


def test_placement_is_part_of_the_disk_format():
    layout = Layout([StorageMember(name, "", 1) for name in "abcde"], 3)
    assert [shard_of("sheep"), *("".join(layout.replicas(shard)) for shard in (0, 1, 511))] == [
        507,
        "bec",
        "bcd",
        "dae",
    ]


def test_placement_by_zones_weights_and_equal_scores_is_part_of_the_disk_format():
    chance, digest, least = random.Random(1), hashlib.sha256(), 5e-324  # The least weight makes ties.
    zones, weights = ("", "", "east", "west"), (0, least, 0.5, 1, 1, 7)
    for count in (1, 2, 3, 8, 40):
        mixed = [
            StorageMember(node_id(n), chance.choice(zones), chance.choice(weights)) for n in range(count)
        ]
        for storage_members in (
            mixed,
            *([member._replace(weight=same) for member in mixed] for same in (least, 0)),
        ):
            layout = Layout(storage_members, 3)
            digest.update(repr([(layout.primaries[s], layout.replicas(s)) for s in range(SHARDS)]).encode())
    assert digest.hexdigest()[:16] == "1986d0a90f4bbd8b"


def test_each_node_of_the_largest_cluster_is_hashed_once_for_all_shards_and_terms(monkeypatch):
    hashed, shake = [], hashlib.shake_128
    monkeypatch.setattr(hashlib, "shake_128", lambda data: hashed.append(data) or shake(data))
    storage_members = [StorageMember(f"one of many {n}", "", 1) for n in range(MAX_MEMBERS)]
    for members in (storage_members, storage_members[1:]):
        layout = Layout(members, 3)
        assert layout.replicas(0) != layout.replicas(1)
    assert len(hashed) == MAX_MEMBERS

import os
import time

import pytest

from sheepgroup.driver import MAX_PAYLOAD_BYTES, Departure
from sheepgroup.testing.cluster_host import wait_until
from sheepgroup_drivers.zookeeper import membership, stream, trimmer
from sheepgroup_drivers.zookeeper.access import Access
from sheepgroup_drivers.zookeeper.options import MAX_PATH_BYTES, Target
from sheepgroup_drivers.zookeeper.records import MemberInfo
from sheepgroup_drivers.zookeeper.session import Session
from sheepgroup_drivers.zookeeper.tree import Snapshot, Tree
from tests.functional.zookeeper.rig import KEY, znodes


def numbered(count, size=8):
    return [number.to_bytes(size) for number in range(count)]


def requests_served(rig):
    return int(rig.server.figures()["zk_packets_received"])


def test_messages_that_are_sent_together_share_a_znode(rig):
    sender, other = rig.form(2)
    sender.send(*numbered(5000, 100))
    wait_until(lambda: len(other.payloads) == 5000)
    assert rig.client().exists(rig.layout.segment(1)).numChildren == len(sender.views) + 1


def test_a_write_whose_answer_is_lost_is_applied_once(rig):
    relay = rig.relay()
    sender, other = rig.start(via=relay.address), rig.start()
    view = rig.gather(sender, other)
    payloads = [b"unanswered %d" % number for number in range(3)]
    for payload in payloads:
        relay.lose_answer_to = f"{rig.layout.segment(1)}/e\0".encode()
        sender.send(payload)
        wait_until(lambda payload=payload: payload in sender.payloads)
        assert relay.lose_answer_to is None
    rig.exchange(sender, other)
    assert sender.payloads[:-2] == other.payloads[:-2] == payloads
    assert sender.view == other.view == view


def test_an_expelled_node_cannot_add_to_the_queue_or_expel_another(rig):
    relay = rig.relay()
    outcast, other = rig.start(via=relay.address), rig.start()
    rig.gather(outcast, other)
    attempt = other.incarnation
    rig.do(relay.close)
    rig.do(other.driver.expel, outcast.incarnation)
    rig.gather(other)
    assert outcast.leased
    outcast.send(b"too late")
    rig.do(outcast.driver.expel, attempt)
    rig.do(relay.open)
    wait_until(lambda: outcast.evictions)
    rig.gather(outcast, other)
    rig.exchange(outcast, other)
    client = rig.client()
    sealed = [client.get(path)[0] for path in znodes(client, rig.layout.segment(1))[1:]]
    assert not any(b"too late" in Access([KEY], rig.path).sealer.open(b"entry", data) for data in sealed)
    assert other.incarnation == attempt


def test_the_largest_message_does_not_cost_the_connection(rig, caplog):
    sender, other = rig.form(2)
    largest = bytes(range(256)) * (MAX_PAYLOAD_BYTES // 256)
    sender.send(largest, largest[: stream.ENTRY_BYTES], largest)
    wait_until(lambda: len(other.payloads) == 3)
    assert other.payloads == [largest, largest[: stream.ENTRY_BYTES], largest]
    assert "Cannot reach" not in caplog.text


def test_the_largest_change_of_view_fits_in_one_request(rig):
    def infos(count):
        return [
            MemberInfo(os.urandom(16), "n" * 255, "h" * 253, 65_535, bytes(8), 3.0, True, bytes(6))
            for _ in range(count)
        ]

    async def commit():
        path = rig.path.ljust(MAX_PATH_BYTES, "p")
        access = Access([KEY, b"new"], path)
        access.use_digest("sha512")  # The longest ACLs.
        session = Session(Target(rig.server.address, path), access, rig.timeout_s, {}, lambda *_: None)
        tree, old = Tree(session, access), membership.first_view(infos(membership.MAX_MEMBERS), 1)
        left = dict.fromkeys(old.members[: membership.MAX_JOINS_PER_VIEW], Departure.GONE)
        new = membership.next_view(old, left, infos(len(left)))
        steps = tree.view_change(Snapshot(old, 0, set(old.members), set(old.members), set()), new)
        try:
            await session.granted_timeout_s()
            return (await session.commit(*steps, repeat=False)).failed is steps[0]
        finally:
            await session.close()

    assert rig.do(commit), "The server should read it all, and only then find that there is no such roster"


def test_the_server_holds_no_more_after_a_million_messages(own_rig):
    nodes = own_rig.form(2)
    sender, most_bytes, batch = nodes[0], 0, [bytes(100)] * 5000
    for sent in range(len(batch), 1_000_001, len(batch)):
        own_rig.do(sender.driver.drain)
        sender.send(*batch)
        if sent % 50_000 == 0:
            most_bytes = max(most_bytes, int(own_rig.server.figures()["zk_approximate_data_size"]))
    wait_until(lambda: all(len(node.payloads) == 1_000_000 for node in nodes))
    assert 0 < most_bytes < stream.WINDOW_BYTES + 2 * stream.ENTRY_BYTES


@pytest.mark.parametrize("direct_readers", [0, 12], ids=["packs", "entries"])
def test_the_counter_starts_again_and_old_znodes_are_trimmed(rig, monkeypatch, direct_readers):
    monkeypatch.setattr(membership, "DIRECT_READERS", direct_readers)
    monkeypatch.setattr(trimmer, "SEGMENT_ENTRIES", 5)
    rig.timeout_s = 3
    nodes, client = rig.form(3), rig.client()
    while max(map(int, client.get_children(rig.layout.queue))) < 8:
        rig.exchange(*nodes)
    assert nodes[0].payloads == nodes[1].payloads == nodes[2].payloads
    assert len(set(nodes[0].payloads)) == len(nodes[0].payloads)
    rig.exchange(nodes[0])  # The last pack is kept with its entries, so make it a small one.
    wait_until(lambda: len(znodes(client, rig.layout.queue) + znodes(client, rig.layout.packs)) <= 8)


def test_joins_that_come_together_share_views(rig):
    first = rig.form(1)[0]
    joiners = [rig.prepare() for _ in range(20)]
    rig.do(lambda: [joiner.join() for joiner in joiners])
    rig.gather(first, *joiners)
    assert len(first.views) <= 1 + 4


def test_goodbyes_that_come_together_share_views(rig):
    last, *leavers = rig.form(17)
    before = len(last.views)
    rig.do(rig.leave_together, leavers)
    rig.gather(last)
    assert len(last.views) - before <= 4
    assert {why for view in last.views for why in view.left.values()} == {Departure.GOODBYE}


def test_a_message_from_each_of_many_does_not_cost_a_read_for_each_pair(own_rig):
    nodes = own_rig.form(48)
    own_rig.exchange(*nodes)
    before = requests_served(own_rig)
    own_rig.do(lambda: [node.driver.send(b"hello") for node in nodes])
    wait_until(lambda: all(node.payloads.count(b"hello") == len(nodes) for node in nodes))
    assert requests_served(own_rig) - before < len(nodes) ** 2 / 2


def test_neither_a_message_nor_a_goodbye_costs_a_listing_for_each_member(rig, monkeypatch):
    leaver, *nodes = rig.form(24)
    rig.exchange(*nodes)
    listings, list_children = [], Session.children
    monkeypatch.setattr(Session, "children", lambda *call: listings.append(call) or list_children(*call))
    rig.exchange(*nodes)
    rig.do(leaver.driver.leave)
    rig.gather(*nodes)
    assert 0 < len(listings) < len(nodes) / 2


def test_renewing_a_lease_wakes_nobody(own_rig):
    def watches_fired():
        figures = own_rig.server.figures()
        return [figures[f"zk_sum_node_{kind}_watch_count"] for kind in ("changed", "created", "children")]

    own_rig.timeout_s = 6
    nodes = own_rig.form(4)
    own_rig.exchange(*nodes)
    before, renewed = watches_fired(), time.monotonic() + own_rig.timeout_s
    wait_until(lambda: all(node.driver.lease_until() > renewed for node in nodes))
    assert watches_fired() == before != ["0"] * 3


def test_messages_pass_a_large_group_whose_oldest_member_is_cut_off(rig, monkeypatch):
    monkeypatch.setattr(membership, "DIRECT_READERS", 0)
    rig.timeout_s = 12
    relay = rig.relay()
    oldest, others = rig.form(1, via=relay.address)[0], [rig.start(), rig.start()]
    view = rig.gather(oldest, *others)
    rig.do(relay.close)
    rig.exchange(*others)
    assert others[0].view == view


@pytest.mark.parametrize("part", ["", "/members", "/alive", "/queue", "/heads", "/roster"])
def test_the_group_forms_again_after_its_znodes_are_deleted_by_hand(rig, part):
    rig.timeout_s = 2
    nodes, client = rig.form(2), rig.client()
    wait_until(lambda: client.exists(f"{rig.path}/roster"))  # The last znode that a new group makes.
    transaction = client.transaction()
    for path in reversed(znodes(client, rig.layout.root + part if part else rig.path)):
        transaction.delete(path)
    assert all(result is True for result in transaction.commit())
    nodes.append(rig.start())
    wait_until(lambda: nodes[0].evictions and nodes[1].evictions)
    rig.gather(*nodes)
    rig.exchange(*nodes)


def test_a_damaged_entry_ends_the_group_and_a_new_one_forms(rig):
    nodes = rig.form(2)
    with rig.client().transaction() as transaction:
        transaction.set_data(rig.layout.head(1), b"")
        transaction.create(f"{rig.layout.segment(1)}/e", b"\xc1 rubbish", sequence=True)
    wait_until(lambda: all(node.evictions for node in nodes))
    rig.gather(*nodes)
    rig.exchange(*nodes)
    assert "damaged" in nodes[0].evictions[0] + nodes[1].evictions[0]

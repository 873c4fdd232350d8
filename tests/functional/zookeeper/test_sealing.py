"""What somebody can do who has every right on the cluster's znodes, but not the key."""

import pytest

from sheepgroup.driver import Departure
from sheepgroup.testing.cluster_host import wait_until
from sheepgroup_drivers.zookeeper import membership
from sheepgroup_drivers.zookeeper.options import TlsOptions, ZooKeeperOptions
from sheepgroup_drivers.zookeeper.stream import ENTRY_BYTES
from tests.functional.zookeeper.rig import KEY, znodes

NEW_KEY = b"n" * 32


def stored(client, path):
    results = [client.get_async(each) for each in znodes(client, path)]
    return b" ".join(result.value[0] or b"" for result in results if result.wait() and result.value)


def entries(rig, client):
    segment = rig.layout.segment(1)
    return [client.get(f"{segment}/{name}")[0] for name in sorted(client.get_children(segment))]


def append(rig, client, data):
    with client.transaction() as transaction:
        transaction.set_data(rig.layout.head(1), data)
        transaction.create(f"{rig.layout.segment(1)}/e", data, sequence=True)


@pytest.mark.parametrize("direct_readers", [0, 12], ids=["packs", "entries"])
def test_no_znode_shows_a_message_or_the_hint(rig, monkeypatch, direct_readers):
    monkeypatch.setattr(membership, "DIRECT_READERS", direct_readers)
    sender, other = rig.form(2)
    sender.send(b"a secret", b"a secret" * (ENTRY_BYTES // 6))
    rig.do(sender.driver.remember, b"a secret")
    rig.do(sender.driver.leave)
    wait_until(lambda: len(other.payloads) == 2)
    rig.gather(other, late := rig.start())
    assert rig.do(late.driver.recall) == b"a secret"
    assert b"secret" not in stored(rig.client(), rig.path)


@pytest.mark.parametrize(
    "forge",
    [
        lambda real: real[-1],
        lambda real: real[-2],
        lambda real: real[-1][:-1] + bytes([real[-1][-1] ^ 1]),
        lambda real: real[0],
    ],
    ids=["last message again", "earlier message again", "altered message", "first view again"],
)
def test_an_entry_that_no_member_appended_ends_the_group_and_is_not_delivered(rig, forge):
    nodes, client = rig.form(2), rig.client()
    for count, payload in enumerate([b"one", b"two"], 1):
        nodes[0].send(payload)
        wait_until(lambda count=count: all(len(node.payloads) == count for node in nodes))
    append(rig, client, forge(entries(rig, client)))
    wait_until(lambda: all(node.evictions or node.payloads[2:] for node in nodes))
    assert [node.payloads for node in nodes] == [[b"one", b"two"]] * 2
    assert "forged" in nodes[0].evictions[0] + nodes[1].evictions[0]
    rig.gather(*nodes)
    rig.exchange(*nodes)


def test_a_joiner_is_not_given_a_message_from_before_its_view(rig):
    (first,), client = rig.form(1), rig.client()
    first.send(b"old")
    wait_until(lambda: first.payloads)
    old = entries(rig, client)[-1]
    rig.gather(first, joiner := rig.start())
    append(rig, client, old)
    rig.exchange(first, joiner)
    assert (first.payloads.count(b"old"), joiner.payloads.count(b"old")) == (1, 0)


def test_a_member_that_is_shown_another_order_does_not_go_on_with_the_others(rig):
    relay, client = rig.relay(), rig.client()
    first, second, misled = rig.start(), rig.start(), rig.start(via=relay.address)
    rig.gather(first, second, misled)
    rig.do(relay.close)
    for count, sender in enumerate([first, second], 1):
        sender.send(b"%d" % count)
        wait_until(lambda count=count: len(first.payloads) == len(second.payloads) == count)
    segment, (*_, one, two) = rig.layout.segment(1), entries(rig, client)
    names = sorted(client.get_children(segment))
    with client.transaction() as transaction:
        for name, data in zip(names[-2:], (two, one), strict=True):
            transaction.delete(f"{segment}/{name}")
            transaction.create(f"{segment}/{name}", data)
    rig.do(relay.open)
    wait_until(lambda: misled.evictions or misled.payloads)
    assert not misled.payloads


def test_a_goodbye_that_the_member_did_not_say_does_not_count(rig):
    (first, victim, third), client = rig.form(3), rig.client()
    for name in ("-bye", "-bye-" + "0" * 32):
        client.create(rig.layout.session_node(victim.incarnation) + name)
    rig.do(first.driver.expel, expelled := third.incarnation)
    left = wait_until(lambda: [view.left for view in first.views if view.left])
    assert left[0] == {expelled: Departure.EXPELLED}


def test_a_request_to_join_that_was_made_up_or_copied_lets_nobody_in(rig):
    (first,), client = rig.form(1), rig.client()
    client.create(rig.layout.session_node(b"a" * 16), b"rubbish")
    client.create(
        rig.layout.session_node(b"b" * 16), client.get(rig.layout.session_node(first.incarnation))[0]
    )
    rig.gather(first, rig.start())
    assert len(first.views) == 2


def test_a_hint_that_was_made_up_is_no_hint(rig):
    (first,) = rig.form(1)
    rig.client().set(rig.layout.hint, b"made up")
    rig.gather(first, second := rig.start())
    assert rig.do(second.driver.recall) == b""


def test_the_hint_passes_through_a_rotation(rig):
    recalled = []
    for keys in ((KEY,), (KEY, NEW_KEY), (NEW_KEY, KEY), (NEW_KEY,)):
        (node,) = rig.form(1, keys=keys)
        recalled.append(rig.do(node.driver.recall))
        rig.do(node.driver.remember, b"%d" % len(recalled))
        rig.do(node.driver.leave)
    assert recalled == [b"", b"1", b"2", b"3"]


def test_what_the_released_version_left_in_the_clear_is_deleted(rig):
    client = rig.client()
    for leftover in ("roster", "queue/3/e0000000007", "heads/3", "packs/1", "members/00ff"):
        client.create(f"{rig.path}/{leftover}", b"a secret", makepath=True)
    rig.form(1)
    wait_until(lambda: b"secret" not in stored(client, rig.path))


def test_a_server_on_another_machine_without_tls_is_warned_of(rig, caplog):
    rig.prepare(via="127.0.0.1:1,localhost:1,[::1]:1")
    rig.prepare(via="zk1.invalid:1", options=ZooKeeperOptions(tls=TlsOptions()))
    assert not caplog.text
    rig.prepare(via="127.0.0.1:1,zk1.invalid:1")
    assert "without TLS" in caplog.text

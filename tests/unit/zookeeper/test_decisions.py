import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sheepgroup.driver import MAX_PAYLOAD_BYTES, Departure, Message
from sheepgroup_drivers.zookeeper import membership as rules
from sheepgroup_drivers.zookeeper import seal
from sheepgroup_drivers.zookeeper import stream as streams
from sheepgroup_drivers.zookeeper.layout import position_of
from sheepgroup_drivers.zookeeper.lease import Lease
from sheepgroup_drivers.zookeeper.records import ENTRY, JoinRequest, MemberInfo, SegmentEnd
from sheepgroup_drivers.zookeeper.seal import Forged, Sealer
from sheepgroup_drivers.zookeeper.stream import Stream

REQUEST_LIMIT_BYTES = 1_048_575


def info(name, port=None, process=None):
    return MemberInfo(name.encode(), name, "host", port or ord(name[0]), (process or name).encode(), 3.0)


def entered(member, view):
    stream = Stream(member, view, position_of(1, 0))
    stream.read(view, b"")
    return stream


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.binary(max_size=100), max_size=8), st.sets(st.integers(0, 12), max_size=4))
def test_a_joiner_gets_just_what_the_others_get_after_its_view_even_amid_pieces(payloads, joins_before):
    view = rules.first_view([info("a")], 1)
    readers = [entered(b"a", view)]
    heard, starts = [[]], [0]
    for payload in payloads:
        readers[0].send(payload)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streams, "ENTRY_BYTES", 32)
        step = 0
        while entry := readers[0].next_entry():
            if step in joins_before:
                view = rules.next_view(view, {}, [info(f"joiner {step}")])
                for reader in readers:
                    reader.read(view, b"")
                readers.append(entered(view.joined[0], view))
                heard.append([])
                starts.append(len(heard[0]))
            for reader, events in zip(readers, heard, strict=True):
                events += reader.read(entry, b"")
            step += 1
    assert heard[0] == [Message(b"a", payload) for payload in payloads]
    assert heard == [heard[0][start:] for start in starts]


@pytest.mark.parametrize("payloads", [[bytes(MAX_PAYLOAD_BYTES)], [b""] * 200_000, [bytes(70_000)] * 30])
def test_no_entry_comes_near_the_request_limit(payloads):
    stream = entered(b"a", rules.first_view([info("a")], 1))
    for payload in payloads:
        stream.send(payload)
    assert not stream.has_room
    while entry := stream.next_entry():
        assert len(ENTRY.encode(entry)) < 0.6 * REQUEST_LIMIT_BYTES
        stream.read(entry, b"")
    assert stream.flushed and stream.has_room


def test_a_sender_stops_at_the_window_until_the_queue_is_trimmed():
    view = rules.first_view([info("a"), info("b")], 1)
    stream, other = entered(b"a", view), entered(b"b", view)
    for _ in range(10_000):
        other.send(b"x")
        other.window.trim(other.position)
        pass_on(other.next_entry(), [stream, other])
    stream.send(b"mine")
    assert stream.next_entry() is None
    assert stream.window.weight <= 2 * streams.WINDOW_BYTES
    stream.window.trim(stream.position - 1)
    assert stream.next_entry().payloads == [b"mine"]


def test_positions_grow_past_32_bits():
    stream = Stream(b"a", rules.first_view([info("a")], 2**31), position_of(2**31, 65_536))
    stream.read(SegmentEnd(b"a", 2**31), b"")
    assert stream.position == position_of(2**31 + 1, 0)


def test_a_restart_displaces_the_member_at_its_address_and_a_rejoin_only_its_own():
    view = rules.first_view([info("a", 1), info("b", 2)], 1)
    assert rules.displaced(view, [JoinRequest(info("new", 1), restarted=True)]) == {b"a": Departure.GONE}
    assert rules.displaced(view, [JoinRequest(info("new", 1, "b"), restarted=False)]) == {
        b"b": Departure.GONE
    }


def test_of_two_restarts_at_one_address_only_the_later_is_let_in():
    requests = [
        JoinRequest(info(name, port), restarted=True) for name, port in (("a", 1), ("b", 2), ("c", 1))
    ]
    assert rules.newest_requests(requests) == requests[1:]


def test_a_broken_group_is_ended_but_not_the_one_that_followed_it():
    request = JoinRequest(info("c"), restarted=False, broken_group=b"a")
    assert set(rules.displaced(rules.first_view([info("a"), info("b")], 1), [request])) == {b"a", b"b"}
    assert not rules.displaced(rules.first_view([info("b")], 2), [request])


def test_each_member_is_watched_by_just_one_other():
    view = rules.first_view([info(name) for name in "abcd"], 1)
    assert [rules.watched_member(view, member).name for member in view.members] == list("dabc")
    assert rules.watched_member(rules.first_view([info("a")], 1), b"a") is None


def test_joiners_wait_while_more_come_but_not_for_ever():
    debouncer, now = rules.JoinDebouncer(1, 0.0, 3.0), 0.0
    for zxid in range(2, 1000):
        if debouncer.is_over(zxid, 16, now):
            break
        now += debouncer.pause_s
    assert 5 * debouncer.pause_s < now <= 3.0


def test_the_lease_counts_from_the_sending_and_a_late_answer_renews_nothing():
    lease = Lease(3.0, 0.0)
    assert lease.renew(sent_at=1.0, now=2.5, server_time_ms=0) and lease.until == 4.0
    assert not lease.renew(sent_at=6.9, now=7.0, server_time_ms=0)
    assert lease.until == 4.0


def test_a_member_that_was_itself_away_holds_that_time_against_nobody():
    lease = Lease(3.0, 0.0)
    lease.renew(0.5, 0.5, 0)
    assert lease.observed_s(since=0.0, now=1.0) == 1.0
    assert lease.observed_s(since=0.0, now=4.0) == 0.0
    lease.renew(4.0, 4.0, 0)
    assert lease.observed_s(since=0.0, now=4.5) == 0.5


def doubting(names):
    """The first of these members is in doubt."""
    view = rules.first_view([info(name) for name in names], 1)
    members = [entered(member, view) for member in view.members]
    members[0].barrier.begin(view)
    return members


def pass_on(entry, members):
    for member in members:
        member.read(entry, b"")


def test_doubt_ends_when_each_member_has_written_after_the_question():
    members = doubter, early, late = doubting("abc")
    early.send(b"before the question")
    for sender in (early, doubter, late, early):
        assert doubter.barrier.awaited
        pass_on(sender.next_entry(), members)
    assert not doubter.barrier.awaited
    assert [member.next_entry() for member in members] == [None] * 3


def test_an_answer_to_an_earlier_question_ends_no_doubt():
    members = doubter, other = doubting("ab")
    request = doubter.next_entry()
    doubter.barrier.begin(doubter.view)
    pass_on(request, members)
    pass_on(other.next_entry(), members)
    assert doubter.barrier.awaited == {b"a", b"b"}


@pytest.mark.parametrize(
    ("leaver", "why", "fails"),
    [(b"c", Departure.SILENT, True), (b"c", Departure.GOODBYE, False), (b"b", Departure.GONE, False)],
)
def test_a_member_in_doubt_gives_up_only_if_one_is_lost_before_it_has_answered(leaver, why, fails):
    members = doubter, answering, _ = doubting("abc")
    for sender in (doubter, answering):
        pass_on(sender.next_entry(), members)
    doubter.read(rules.next_view(doubter.view, {leaver: why}), b"")
    assert doubter.barrier.failed == fails


def test_an_entry_that_a_joiner_overtakes_is_sent_again_and_delivered_once():
    sender = entered(b"a", rules.first_view([info("a")], 1))
    sender.send(b"once")
    overtaken = sender.next_entry()
    sender.read(rules.next_view(sender.view, {}, [info("b")]), b"")
    again = sender.next_entry()
    for reader in (entered(b"b", sender.view), sender):
        events = [reader.read(entry, b"") for entry in (overtaken, again, overtaken)]
        assert events == [[], [Message(b"a", b"once")], []]


def test_an_entry_is_refused_after_a_gap_and_after_its_sender_has_left():
    view = rules.first_view([info("a"), info("b")], 1)
    sender, sent = entered(b"a", view), []
    for _ in range(2):
        sender.send(b"x")
        sent.append(sender.next_entry())
        sender.read(sent[-1], b"")
    for entries in (
        sent[1:],
        [rules.next_view(view, {b"a": Departure.GONE}), sent[0]],
        [SegmentEnd(b"a", 0)],
    ):
        reader = entered(b"b", view)
        with pytest.raises(Forged):
            [reader.read(entry, b"") for entry in entries]


def test_a_seal_opens_with_any_shared_key_and_only_whole_and_in_its_place(monkeypatch):
    monkeypatch.setattr(seal, "SEALS_PER_DATA_KEY", 1)
    writer, reader = Sealer([b"old", b"new"], "/path"), Sealer([b"newer", b"new"], "/path")
    assert [reader.open(b"hint", writer.seal(b"hint", b"text")) for _ in range(3)] == [b"text"] * 3
    sealed = writer.seal(b"hint", b"text")
    spoiled = [sealed[:at] + bytes([sealed[at] ^ 1]) + sealed[at + 1 :] for at in range(len(sealed))]
    attempts = [(reader, b"hint", data) for data in (*spoiled, *(sealed[:at] for at in range(len(sealed))))]
    attempts += [
        (Sealer([b"newer"], "/path"), b"hint", sealed),
        (Sealer([b"new"], "/other"), b"hint", sealed),
    ]
    for sealer, purpose, data in (*attempts, (reader, b"entry", sealed)):
        with pytest.raises(Forged):
            sealer.open(purpose, data)


def test_a_lease_that_is_shorter_than_its_session_lapses_early_and_gives_up_no_sooner():
    lease = Lease(3.0, 0.0)
    lease.length_s = 1.5
    lease.renew(1.0, 1.0, 0)
    assert (lease.confirmed_at, lease.until, lease.give_up_at) == (1.0, 2.5, 7.0)
    assert lease.has_lapsed(2.5)


def test_an_outage_that_is_short_for_our_lease_is_not_the_silence_of_a_member_with_a_shorter_one():
    lease = Lease(3.0, 0.0)
    lease.watched_length_s = 1.5
    lease.renew(0.0, 0.0, 0)
    lease.renew(0.6, 1.4, 0)
    assert lease.observed_s(since=-0.3, now=1.4) == 0.0


def test_a_revoked_lease_is_not_renewed_by_a_write_that_was_under_way():
    lease = Lease(3.0, 0.0)
    lease.revoke()
    lease.renew(1.0, 1.0, 0)
    assert lease.until == 0.0


def test_anothers_write_is_dated_by_the_servers_clock_but_a_jump_of_that_does_little():
    lease = Lease(3.0, 10.0)
    lease.renew(10.0, 10.0, server_time_ms=5_000_000)
    assert lease.to_local_time(4_999_500, earliest=9.0, latest=10.5) == 9.5
    assert [lease.to_local_time(jumped, earliest=9.0, latest=10.5) for jumped in (0, 9_000_000)] == [
        9.0,
        10.5,
    ]

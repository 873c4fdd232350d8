"""No bytes, sealed or not, make the transport raise, or hold more than its limits."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from sheepgroup_drivers.knet.transport import wire
from sheepgroup_drivers.knet.transport.events import Received
from sheepgroup_drivers.knet.transport.receive_stream import ReceiveStream
from sheepgroup_drivers.knet.transport.seal import REPLAY_WINDOW, Keyring, ReplayWindow
from simulators.network import DatagramNetwork, SimulatedTransport
from simulators.world import World

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
SOURCE = ("10.0.0.1", 7000)
counts = st.integers(0, 3000) | st.integers(0, wire.MAX_COUNT)
sizes = st.integers(0, wire.MAX_MTU)
controls = st.one_of(
    st.builds(wire.Ack, counts, counts, st.lists(st.tuples(counts, counts), max_size=4)),
    st.builds(wire.Ping, counts, sizes),
    st.builds(wire.Pong, st.integers(0, 9), sizes, st.integers(0, 9), sizes, st.booleans()),
).map(wire.CONTROLS.encode)


def met():
    network, events = DatagramNetwork(World(0)), []
    a = SimulatedTransport(network, "a", "10.0.0.1:7000", lambda events: None)
    b = SimulatedTransport(network, "b", "10.0.0.2:7000", events.extend)
    a.contact(b.addresses[0])
    network.world.run(0.1)
    events.clear()
    return network.world, a, b, events


def packets_of(world, a, b, payload):
    a.send(b.id, payload)
    return [packet for transmit in a.core.poll(world.now) for packet in transmit.datagrams]


@seeded
@given(st.data())
def test_bytes_without_the_key_get_no_answer_and_change_nothing(data):
    world, a, b, _ = met()
    (real,) = packets_of(world, a, b, b"message")
    junk = data.draw(
        st.one_of(
            st.builds(
                bytes.__add__,
                st.sampled_from([b"", wire.MAGIC + b"\1", real[:5], real]),
                st.binary(min_size=1),
            ),
            st.integers(0, len(real) - 1).map(lambda length: real[:length]),
            st.integers(0, 8 * len(real) - 1).map(
                lambda bit: (int.from_bytes(real) ^ 1 << bit).to_bytes(len(real))
            ),
        ).filter(lambda junk: junk != real)
    )
    heard = b.last_heard(a.id)
    b.core.receive(world.now, 0, SOURCE, junk)
    b.core.receive_train(world.now, 0, SOURCE, junk * 3, len(junk) or 1)
    assert (b.core.take_events(), b.core.poll(world.now), b.last_heard(a.id)) == ([], [], heard)
    b.core.receive(world.now, 0, SOURCE, real)
    assert b.core.take_events() == [Received(a.id, b"message")]


@seeded
@given(st.lists(st.tuples(st.integers(0, 9), st.booleans()), max_size=20))
def test_a_train_with_damaged_repeated_and_shuffled_packets_gives_the_message_once(order):
    world, a, b, _ = met()
    payload = bytes(range(256)) * 60
    packets = packets_of(world, a, b, payload)[:11]
    damaged = [packets[index][:-1] + bytes([packets[index][-1] ^ flip]) for index, flip in order]
    for train in (damaged, packets, packets):
        b.core.receive_train(world.now, 0, SOURCE, b"".join(train), len(packets[0]))
    assert b.core.take_events() == [Received(a.id, payload)]


@seeded
@given(
    st.lists(
        st.tuples(
            st.sampled_from(
                [wire.DATA, wire.DATAGRAM, wire.CONTROL, wire.CONTROL, wire.PROBE, wire.TRAIN_PROBE, 0]
            ),
            st.binary() | controls,
            st.integers(0, 40) | st.integers(0, (1 << 64) - 1),
        ),
        max_size=12,
    )
)
def test_nonsense_under_the_right_key_raises_nothing_and_a_fresh_stream_works(packets):
    world, a, b, events = met()
    b.send(a.id, bytes(2000))
    b.core.poll(world.now)
    session = a.core._peers[b.id].session
    for kind, body, value in packets:
        b.core.receive(world.now, 0, SOURCE, session.seal(kind, 0, body, value))
        b.flush()
    world.run(0.3)
    a.forget(b.id)
    a.send(b.id, b"afterwards")
    assert world.run(5, lambda: Received(a.id, b"afterwards") in events)


@seeded
@given(st.lists(st.binary(max_size=40), max_size=8), st.data())
def test_pieces_that_overlap_and_come_in_any_order_make_the_same_messages(messages, data):
    stream = b"".join(wire.MESSAGE_LENGTH.pack(len(message)) + message for message in messages)
    pieces = data.draw(st.lists(st.tuples(st.integers(0, len(stream)), st.integers(1, 30))))
    pieces += [(start, 7) for start in range(0, len(stream), 7)]
    receive_stream, arrived, have = ReceiveStream(), [], set()
    for start, length in data.draw(st.permutations(pieces)):
        arrived += receive_stream.add(0, 0, start, stream[start : start + length])
        have |= set(range(start, min(start + length, len(stream))))
        ack = receive_stream.acknowledge()
        assert {at for start, end in [(0, ack.complete), *ack.held] for at in range(start, end)} <= have
        assert ack.complete not in have
    assert arrived == messages


def test_no_two_sessions_share_a_key_even_if_their_nonces_are_the_same():
    ids, tokens = [bytes([number]) * wire.PEER_ID_BYTES for number in range(3)], (1, 2)
    sessions = [
        Keyring(own, [key], bytes).session(token, peer, peer_token, key)
        for own, peer in itertools.permutations(ids, 2)
        for key, token, peer_token in itertools.product([b"old", b"new"], tokens, tokens)
    ]
    packets = [session.seal(wire.DATAGRAM, 0, bytes(16)) for session in sessions]
    assert len({packet[wire.NONCE] for packet in packets}) == 1
    assert len({packet[wire.HEADER.size : -wire.TAG_BYTES] for packet in packets}) == len(sessions)


def test_data_beyond_the_window_is_not_kept_and_an_ack_fits_the_smallest_mtu():
    receive_stream = ReceiveStream()
    receive_stream.add(0, 0, wire.STREAM_WINDOW_BYTES, b"x")
    assert receive_stream.acknowledge().held == []
    largest = wire.Ack(wire.MAX_COUNT, wire.MAX_COUNT, [(wire.MAX_COUNT,) * 2] * wire.MAX_ACK_RANGES)
    assert len(wire.CONTROLS.encode(largest)) <= wire.MAX_DATAGRAM_BYTES


@seeded
@given(st.lists(st.integers(0, 30) | st.integers(REPLAY_WINDOW - 10, REPLAY_WINDOW + 30) | counts))
def test_the_replay_window_admits_each_recent_number_once(numbers):
    window, seen = ReplayWindow(), set()
    for number in numbers:
        assert window.admit(number) == (number not in seen and number > max(seen, default=0) - REPLAY_WINDOW)
        seen.add(number)

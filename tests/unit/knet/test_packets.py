import typing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sheepgroup.codec import DecodeError
from sheepgroup_drivers.knet.driver import PACKETS
from sheepgroup_drivers.knet.messages import MAX_EXPELS, MAX_MEMBERS, AnyPacket, HealthReport, Heartbeat
from sheepgroup_drivers.knet.transport.wire import MAX_DATAGRAM_BYTES
from simulators.knet.process import KnetProcess
from simulators.knet.schedule import contract_schedule
from simulators.world import World


def test_every_kind_of_packet_that_schedules_send_survives_the_wire(monkeypatch):
    unseen, send = set(typing.get_args(AnyPacket)), KnetProcess._send

    def through_the_codec(process, peers, packet):
        unseen.discard(type(packet))
        data = PACKETS.encode(packet)
        assert PACKETS.decode(data) == packet
        assert packet.reliable or len(data) <= MAX_DATAGRAM_BYTES
        send(process, peers, packet)

    monkeypatch.setattr(KnetProcess, "_send", through_the_codec)
    for seed in range(1000):
        contract_schedule(World(seed))
        if not unseen:
            break
    assert not unseen


def test_the_largest_heartbeat_fits_a_datagram():
    health = HealthReport(bytes(MAX_MEMBERS), (MAX_MEMBERS - 1,) * MAX_EXPELS, 1 << 40, *[True] * 4)
    heartbeat = Heartbeat(bytes(16), 1 << 40, bytes(16), 1.5, 1.5, True, health, 1.5, 1.5)
    assert len(PACKETS.encode(heartbeat)) <= MAX_DATAGRAM_BYTES


@settings(derandomize=True, deadline=None)
@given(st.integers(17, 127), st.binary(max_size=30))
def test_a_packet_of_an_unknown_kind_is_a_decode_error(kind, rest):
    with pytest.raises(DecodeError):
        PACKETS.decode(bytes((0x92, kind)) + rest)

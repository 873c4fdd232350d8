"""The judgements that real machines are slow or awkward to provoke."""

import pytest

from sheepgroup.doctor.judge import judge
from sheepgroup.doctor.observations import Clock, Disk, Observations, Peer
from sheepgroup.rpc.diagnostics_pb2 import Description, Probe, Target
from sheepgroup.rpc.group_pb2 import SPACE_ENOUGH, Node
from sheepgroup.udp_echo import answer_echo, echo_reply, echo_request

PEER = "192.0.2.2:7000"


def results(check, peer=None, address="192.0.2.1:7000", syncs=(0.001,), **seen):
    own = Description(node=Node(address=address), present=seen.pop("present", ()))
    disk = Disk("/srv", 1 << 40, SPACE_ENOUGH, syncs)
    observations = Observations("knet", own, "key", ("ab",), disk=disk, peers=[peer] if peer else [], **seen)
    return [finding.result for finding in judge(observations) if finding.check == check]


def answering(**seen):
    return Peer(PEER, description=Description(node=Node(address=PEER)), **seen)


def refusing():
    return Peer(PEER, [Probe(target=Target(address=PEER), outcome=Probe.OUTCOME_REFUSED)])


@pytest.mark.parametrize(
    ("clock", "result"),
    [
        (Clock(0.5, 0.1), "ok"),
        (Clock(-1.5, 0.1), "problem"),
        (Clock(0.9, 0.8), "unchecked"),
        (None, "unchecked"),
    ],
)
def test_a_clock_is_judged_only_as_far_as_it_was_measured(clock, result):
    assert results("clock", answering(clock=clock)) == [result]


@pytest.mark.parametrize(
    ("syncs", "result"), [((0.01, 0.01, 0.5), "ok"), ((0.01, 0.01, 1.2), "problem"), ((0.2,) * 5, "problem")]
)
def test_a_disk_is_slow_by_its_median_or_by_one_long_sync(syncs, result):
    assert results("sync", syncs=syncs) == [result]


@pytest.mark.parametrize(
    ("path_mtu", "fixed_mtu", "result"),
    [(1400, 0, "problem"), (1400, 1400, "ok"), (1500, 9000, "problem"), (0, 0, "unchecked")],
)
def test_the_path_mtu_is_held_against_the_configured_one(path_mtu, fixed_mtu, result):
    target = Target(address=PEER, udp=True)
    probe = Probe(target=target, outcome=Probe.OUTCOME_OPEN, path_mtu=path_mtu, route_mtu=1500)
    assert results("mtu", answering(outward=[probe]), fixed_mtu=fixed_mtu)[0] == result


def test_a_refused_port_is_a_problem_only_if_the_node_is_known_to_run():
    assert results("port-out", refusing()) == ["unchecked"]
    assert results("port-out", refusing(), present=[Node(address=PEER)]) == ["problem"]


def test_a_node_on_loopback_cannot_have_peers_on_other_machines():
    assert results("name", refusing(), address="127.0.0.1:7000") == ["problem"]


def test_an_echo_needs_a_key_and_is_smaller_than_its_request():
    nonce = bytes(16)
    request = echo_request(b"new", nonce)
    assert answer_echo([b"old", b"new"], request) == echo_reply(nonce)
    assert len(echo_reply(nonce)) < len(request)
    assert not answer_echo([b"old"], request)
    assert not any(answer_echo([b"new"], request[:length]) for length in range(len(request)))

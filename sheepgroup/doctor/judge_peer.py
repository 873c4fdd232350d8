"""The findings about one peer, with no I/O."""

from collections.abc import Iterator

from sheepgroup.doctor.findings import Finding, ok, problem, unchecked
from sheepgroup.doctor.observations import Observations, Peer
from sheepgroup.rpc.address import split_address
from sheepgroup.rpc.diagnostics_pb2 import Description, Probe

MAX_SKEW_S = 1.0

_HERE = "this node"
_START_IT = "Start the node there, or `sheepgroup doctor --stay 60` in its place, and run this again."
_MEND_MTU = "Set one MTU on all interfaces and switches between the two, or let ICMP through."


def judge_peer(seen: Observations, peer: Peer) -> Iterator[Finding]:
    if not peer.description:
        yield from _without_description(seen, peer)
        return
    yield _key(seen, peer, peer.description)
    for probe in peer.outward:
        yield from _port(seen, peer, probe, peer.description, "port-out")
    for probe in peer.back or ():
        yield from _port(seen, peer, probe, seen.own, "port-in")
    if peer.call_error:
        yield problem("peer", peer.call_error, "See its log, and run this again.", peer.address)
    if peer.back is None:
        text = f"The way back from {peer.name} was not tried."
        yield unchecked("port-in", text, "Mend the problems above, and run this again.", peer.address)
    for told, check in ((peer.description, "port-out"), (seen.own, "port-in")):
        if told.node.store_address.endswith(":0"):
            text = f"The store of {told.node.name or told.node.address} chooses its port when it starts."
            yield unchecked(check, text, "Run this again after the start.", peer.address)
    yield _large_call(peer)
    yield _clock(peer)


def judge_unresolved(probe: Probe, sender: str, peer: str) -> Finding:
    host, _ = split_address(probe.target.address)
    text = f"The name {host} does not resolve on {sender}: {probe.detail}."
    remedy = f"Correct it, or add it to DNS or /etc/hosts; `getent ahosts {host}` must find it there."
    return problem("name", text, remedy, peer)


def _without_description(seen: Observations, peer: Peer) -> Iterator[Finding]:
    tcp, *udp = peer.outward
    address, port = peer.address, split_address(peer.address)[1]
    echoes = [probe for probe in udp if probe.outcome == Probe.OUTCOME_OPEN]
    remedy = "Mend the problems above, and run this again."
    if tcp.outcome == Probe.OUTCOME_UNRESOLVED:
        yield judge_unresolved(tcp, _HERE, address)
    elif tcp.outcome == Probe.OUTCOME_OPEN:
        yield ok("port-out", f"This node reaches {address} on TCP.", address)
        if peer.other_key:
            text = f"The node at {address} has another cluster key than {seen.fingerprints[0]}."
            mend = (
                "Compare `sheepgroup key list` on both. Give the odd one the cluster's key, and restart it."
            )
            yield problem("key", text, mend, address)
        elif peer.call_error:
            mend = (
                "Check that a node of this version runs there and is not paused, that it accepts the key "
                f"{seen.fingerprints[0]}, and that large packets pass."
            )
            yield problem("peer", peer.call_error, mend, address)
    elif peer.loopback:
        text = f"Nothing answers at {address}, and {peer.loopback}."
        yield problem("name", text, "If that is another machine, map its name to its real address.", address)
    elif echoes or _is_present(seen, address):
        text = f"A node runs at {address}, but this node cannot reach it on TCP: {tcp.detail}."
        yield problem("port-out", text, f"Let in TCP port {port} there, from this machine.", address)
    elif tcp.outcome == Probe.OUTCOME_REFUSED:
        text = f"No node runs at {address}, or a firewall rejects TCP port {port}."
        yield unchecked("port-out", text, remedy := _START_IT, address)
    else:
        text = f"This node cannot reach {address} on TCP: {tcp.detail}."
        mend = f"Check the address and that the machine is up, and let in TCP port {port} there."
        yield problem("port-out", text, mend, address)
    for probe in echoes:
        yield ok("port-out", f"This node reaches {address} on UDP.", address)
        yield _mtu(seen, peer, probe, _HERE, address)
    key = "" if peer.other_key else "key, "
    text = f"Not checked for {address}: the {key}other ports, way back, MTU of TCP and clock."
    yield unchecked("peer", text, remedy, address)


def _is_present(seen: Observations, address: str) -> bool:
    """Whether any node has the one at this address in its group now."""
    described = filter(None, (seen.own, *(peer.description for peer in seen.peers)))
    return any(node.address == address for told in described for node in told.present)


def _key(seen: Observations, peer: Peer, told: Description) -> Finding:
    if tuple(told.key_fingerprints) == seen.fingerprints:
        return ok("key", f"{peer.name} has the same key.", peer.address)
    # It has answered, so each accepts the key that the other uses.
    text = f"{peer.name} has the keys {', '.join(told.key_fingerprints)}, which fit ours, as in a rotation."
    return ok("key", text, peer.address)


def _port(seen: Observations, peer: Peer, probe: Probe, owner: Description, check: str) -> Iterator[Finding]:
    """`owner` describes the node whose port was tried."""
    sender, receiver = (_HERE, peer.name) if check == "port-out" else (peer.name, _HERE)
    target = probe.target
    protocol = "UDP" if target.udp else "TCP"
    part = "knet" if target.udp else "store" if target.address == owner.node.store_address else "daemon"
    way = f"From {sender} to {receiver}, the {part} port ({protocol} {target.address})"
    if probe.outcome == Probe.OUTCOME_OPEN:
        yield ok(check, f"{way} is open.", peer.address)
        if target.udp:
            yield _mtu(seen, peer, probe, sender, receiver)
    elif probe.outcome == Probe.OUTCOME_UNRESOLVED:
        yield judge_unresolved(probe, sender, peer.address)
    elif probe.outcome == Probe.OUTCOME_NOT_ALLOWED:
        text = f"{way} was not tried: {sender} knows no node there, and saw the call come from elsewhere."
        remedy = f"Check --advertise, and that name on {sender}. If both are right, run this after the join."
        yield unchecked(check, text, remedy, peer.address)
    else:
        remedy = (
            f"Let in {protocol} port {split_address(target.address)[1]} on {receiver}, and its answers on "
            f"{sender}. Check that the address is the right one."
        )
        yield problem(check, f"{way} is closed: {probe.detail}.", remedy, peer.address)


def _mtu(seen: Observations, peer: Peer, probe: Probe, sender: str, receiver: str) -> Finding:
    way = f"From {sender} to {receiver} ({probe.target.address})"
    if not (probe.path_mtu and probe.route_mtu):
        text = f"{way}, the path MTU was not found in time."
        return unchecked("mtu", text, "The path is slow or loses packets. Run this again.", peer.address)
    text = f"{way}, the path MTU is {probe.path_mtu}"
    if probe.path_mtu < seen.fixed_mtu:
        remedy = f"Remove knet.mtu, or set it to {probe.path_mtu}."
        return problem("mtu", f"{text}, but knet.mtu is {seen.fixed_mtu}.", remedy, peer.address)
    if probe.path_mtu < probe.route_mtu and not seen.fixed_mtu:
        text += f", but the sender's is {probe.route_mtu}, and larger packets vanish."
        remedy = f"{_MEND_MTU} If only UDP is limited, and on purpose, set knet.mtu to {probe.path_mtu}."
        return problem("mtu", text, remedy, peer.address)
    return ok("mtu", f"{text}.", peer.address)


def _large_call(peer: Peer) -> Finding:
    if peer.large_call_passed is None:
        text = f"Large packets to {peer.name} were not tried over TCP."
        return unchecked("mtu", text, "Run this again when it answers.", peer.address)
    if peer.large_call_passed:
        return ok("mtu", f"Large messages pass over TCP, to {peer.name} and back.", peer.address)
    text = f"{peer.name} answers small calls, but a large one hangs: full-sized TCP packets seem to vanish."
    return problem("mtu", text, _MEND_MTU, peer.address)


def _clock(peer: Peer) -> Finding:
    if not (clock := peer.clock):
        text = f"The clock of {peer.name} was not read."
        return unchecked("clock", text, "Run this again when it answers.", peer.address)
    skew_s, side = abs(clock.ahead_s), "ahead of" if clock.ahead_s > 0 else "behind"
    text = f"The clock of {peer.name} is {skew_s:.3f} s {side} this one, give or take {clock.error_s:.3f} s."
    if skew_s - clock.error_s > MAX_SKEW_S:
        remedy = (
            "Run NTP on both. No data is at risk, but times in the history and certificates' expiry are off."
        )
        return problem("clock", text, remedy, peer.address)
    if skew_s + clock.error_s > MAX_SKEW_S:
        return unchecked("clock", text, "That is too inexact to judge. Run this again.", peer.address)
    return ok("clock", text, peer.address)

"""Turns observations into findings, with no I/O. What was not seen is unchecked, and never passes."""

import shlex
from collections import defaultdict
from collections.abc import Iterator
from statistics import median

from sheepgroup.doctor.findings import Finding, ok, problem, unchecked
from sheepgroup.doctor.judge_peer import judge_peer, judge_unresolved
from sheepgroup.doctor.observations import Disk, Observations
from sheepgroup.hosts import is_loopback
from sheepgroup.rpc.address import split_address
from sheepgroup.rpc.diagnostics_pb2 import Description, Probe
from sheepgroup.rpc.group_pb2 import SPACE_FULL, SPACE_NEARLY_FULL

SLOW_MEDIAN_SYNC_S = 0.1
SLOW_SYNC_S = 1.0
"""As for the trouble disk-slow."""


def judge(seen: Observations) -> list[Finding]:
    findings = [*_key(seen), *_names(seen), *_own_ports(seen), *_directory(seen), *_driver(seen)]
    for peer in seen.peers:
        findings += judge_peer(seen, peer)
    if not seen.peers:
        text = "No peer is known, so no peer's ports, key, MTU or clock were checked."
        findings.append(unchecked("peers", text, "If there are any, name one with --peer HOST:PORT."))
    return [*findings, *_zones(seen)]


def _key(seen: Observations) -> Iterator[Finding]:
    if seen.key_missing:
        text = f"There is no cluster key at {seen.key_file}, so `serve` would make one that no peer has."
        make = f"SHEEPGROUP_KEY_FILE={shlex.quote(seen.key_file)} sheepgroup key new"
        yield problem(
            "key", text, f"Copy the file from a node. For the first node of a cluster, run `{make}`."
        )
    elif seen.key_error:
        yield problem("key", seen.key_error, "Mend the file, or name another with --key-file.")
    elif seen.own.started and tuple(seen.own.key_fingerprints) != seen.fingerprints:
        text = (
            f"{seen.key_file} has the keys {', '.join(seen.fingerprints)}, "
            f"but the node runs with {', '.join(seen.own.key_fingerprints)}."
        )
        yield problem("key", text, "Restart the node: it reads its keys only when it starts.")
    else:
        first, *others = seen.fingerprints
        also = f"; it also accepts {', '.join(others)}" if others else ""
        yield ok("key", f"The key in {seen.key_file} has the fingerprint {first}{also}.")


def _names(seen: Observations) -> Iterator[Finding]:
    address = seen.own.node.address
    remote = [peer for peer in seen.peers if not (peer.loopback or _on_loopback(peer.address))]
    if seen.address_error:
        yield problem("name", seen.address_error, "Mend the name or the address: `serve` would wait for it.")
    elif seen.loopback_warnings:
        for warning in seen.loopback_warnings:
            yield problem(
                "name", warning, "Use a name or an address by which the other machines reach this one."
            )
    elif remote and _on_loopback(address):
        text = f"This node publishes {address}, which {remote[0].address} cannot reach from another machine."
        yield problem("name", text, "Give --listen an address of this machine on the peers' network.")
    else:
        yield ok("name", f"This machine has the address to listen on, and publishes {address}.")


def _on_loopback(address: str) -> bool:
    return is_loopback(split_address(address)[0])


def _own_ports(seen: Observations) -> Iterator[Finding]:
    for error in seen.listen_errors:
        yield problem(
            "listen", error, "Free the port, or correct the settings; `ss -tulpn` shows who has it."
        )
    if seen.answering:
        how = "runs" if seen.own.started else "has not started, and its ports are free"
        yield ok("listen", f"The node {how}.")
    elif not seen.listen_errors:
        text = "The node's own ports were not tried."
        yield unchecked("listen", text, "That needs the key, the node's address, and a port other than 0.")


def _directory(seen: Observations) -> Iterator[Finding]:
    if seen.directory_error:
        remedy = "Check --dir, that its disk is mounted, and that you are the node's user."
        yield problem("directory", seen.directory_error, remedy)
    elif seen.own.node.id:
        yield ok("directory", f"The directory holds the node {seen.own.node.name} ({seen.own.node.id}).")
    else:
        yield ok("directory", "The directory is empty or absent, so `serve` would make a new node.")
    if seen.disk:
        yield _sync_time(seen.disk)
        yield _space(seen.disk, seen.stores_data)
    else:
        yield problem("sync", seen.disk_error, "Check the disk and its mount, and the kernel's log.")
        yield unchecked("space", "The free space is not known.", "Mend the disk first.")


def _sync_time(disk: Disk) -> Finding:
    if disk.write_error:
        text = f"Cannot write and sync a file in {disk.folder}: {disk.write_error}."
        return problem("sync", text, "Run this as the node's user, and let that user write there.")
    usual_s, slowest_s = median(disk.sync_times_s), max(disk.sync_times_s)
    text = f"A sync in {disk.folder} takes {usual_s * 1000:.1f} ms, and {slowest_s * 1000:.1f} ms at worst."
    if usual_s >= SLOW_MEDIAN_SYNC_S or slowest_s >= SLOW_SYNC_S:
        remedy = (
            "Every epoch and every put waits for a sync. Check the disk and its other users, or use another."
        )
        return problem("sync", text, remedy)
    return ok("sync", text)


def _space(disk: Disk, stores_data: bool) -> Finding:
    text = f"The disk has {disk.free_bytes >> 20:,} MiB free"
    remedy = "Free some space, or use a larger disk."
    if disk.space == SPACE_FULL and stores_data:
        return problem("space", f"{text}, too little beyond the reserve for any put.", remedy)
    if disk.space in (SPACE_FULL, SPACE_NEARLY_FULL):
        return problem("space", f"{text}, and is nearly full.", remedy)
    return ok("space", f"{text}.")


def _driver(seen: Observations) -> Iterator[Finding]:
    for server in seen.servers:
        address = server.target.address
        if server.outcome == Probe.OUTCOME_OPEN:
            yield ok("zookeeper", f"The ZooKeeper server {address} accepts TCP connections.", address)
        elif server.outcome == Probe.OUTCOME_UNRESOLVED:
            yield judge_unresolved(server, "this node", address)
        else:
            text = f"This node cannot reach the ZooKeeper server {address}: {server.detail}."
            remedy = f"Start the server, or let in TCP port {split_address(address)[1]} on its machine."
            yield problem("zookeeper", text, remedy, address)
    if seen.driver not in ("local", "knet", "zookeeper"):
        text = f"What the driver {seen.driver} needs of the network is not known."
        yield unchecked("driver", text, "See its manual.")


def _zones(seen: Observations) -> Iterator[Finding]:
    if seen.driver == "local":
        yield ok("zone", "The local driver keeps all nodes on one host, so zones are not about hosts.")
        return
    hosts: dict[str, dict[str, Description]] = defaultdict(dict)
    for told in (seen.own, *(peer.description for peer in seen.peers)):
        if told and told.host_id:
            hosts[told.host_id][told.instance] = told
    mixed = [[*nodes.values()] for nodes in hosts.values() if len(nodes) > 1]
    # A node without a zone is a zone of its own.
    mixed = [nodes for nodes in mixed if len({told.node.zone or told.instance for told in nodes}) > 1]
    for nodes in mixed:
        each = ", ".join(sorted(map(_with_zone, nodes)))
        text = f"These nodes share a host but not a zone, so one failure may take several copies: {each}."
        remedy = (
            "Give them one zone, with --zone or `sheepgroup node set NAME --zone ZONE`, or move them apart."
        )
        yield problem("zone", text, remedy)
    unknown = [peer.name for peer in seen.peers if not (peer.description and peer.description.host_id)]
    if unknown := unknown + ([] if seen.own.host_id else ["this node"]):
        text = f"The host is not known of {', '.join(unknown)}."
        yield unchecked("zone", text, "Run this again when every node answers.")
    elif seen.peers and not mixed:
        yield ok("zone", "Nodes that share a host share a zone.")


def _with_zone(told: Description) -> str:
    node = told.node
    return f"{node.name or node.address} ({f'zone {node.zone}' if node.zone else 'no zone'})"

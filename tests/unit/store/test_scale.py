"""What one node sends and reads, and what a client keeps open, at the stated limits."""

import asyncio
from types import SimpleNamespace

from sheepgroup.client.store import routes as store_routes
from sheepgroup.limits import MAX_COPIES, MAX_RPC_BYTES, MAX_WEIGHT
from sheepgroup.rpc.admin_pb2 import ClusterInfo
from sheepgroup.rpc.group_pb2 import STATUS_RUNNING, Epoch, Node
from sheepgroup.rpc.store_pb2 import ShardMap
from sheepgroup.store.core.peering import Term
from sheepgroup.store.core.primary import PEERING_WAIT_S
from sheepgroup.store.core.router import Router
from sheepgroup.store.messages import (
    REQUESTS,
    Done,
    GetStats,
    PeerInfo,
    Query,
    ReplicaSet,
    SaveHistories,
    ShardHistory,
    ShardSummary,
)
from sheepgroup.store.options import StoreOptions
from sheepgroup.store.placement import Layout, StorageMember
from sheepgroup.store_protocol import SHARDS
from sheepgroup_drivers.zookeeper.membership import MAX_MEMBERS

IDS = [f"{number:032x}" for number in range(MAX_MEMBERS)]
EMPTY = PeerInfo(0, {}, {})


def entered(layout, term):
    """The router of the first shard's primary."""
    router = Router(layout.primaries[0], StoreOptions())
    router.enter(Term(term, 0, layout, {node: node for node in IDS}), 0)
    return router


def calls(router, now=0):
    router.run(now)
    found = [*router.sends, *((router.node, call) for call in router.disk)]
    router.sends, router.disk = [], []
    return found


def peer(router, info_of):
    """Answers the queries and records, and returns the records for each node."""
    records = {}
    while found := [each for each in calls(router) if isinstance(each[1].request, Query | SaveHistories)]:
        for node, (request, respond) in found:
            if isinstance(request, SaveHistories):
                records.setdefault(node, []).append(request)
            respond(info_of(node) if isinstance(request, Query) else Done())
    return records


def test_histories_that_outgrow_one_request_are_recorded_in_several():
    members, absent = IDS[:MAX_COPIES], IDS[-8:]
    layout = Layout(
        [StorageMember(node, "", MAX_WEIGHT if node == IDS[0] else 1) for node in members], MAX_COPIES
    )
    sets = tuple(ReplicaSet(term, (*members[:-1], node), term) for term, node in enumerate(absent, 1))
    history = ShardHistory(len(sets), sets[-1].nodes, 1, sets)
    info = PeerInfo(
        0, dict.fromkeys(range(SHARDS), history), dict.fromkeys(range(SHARDS), ShardSummary(1, 0, 1))
    )
    router = entered(layout, history.at + 1)
    records = peer(router, lambda _: info)
    sizes = [len(REQUESTS.encode(record)) for record in records[IDS[1]]]
    assert max(sizes) < MAX_RPC_BYTES < sum(sizes)
    for node in members:
        assert sorted(shard for record in records[node] for shard in record.histories) == [*range(SHARDS)]
    assert all(shard.plan for shard in router.term_state.primary.shards.values())
    router.close()


def test_health_during_recovery_asks_only_the_nodes_that_have_the_shard():
    layout = Layout([StorageMember(node, "", 1) for node in IDS], 3, shards=1)
    replicas = layout.replicas(0)
    earlier = tuple(node for node in IDS if node not in replicas)[:3]
    histories = {0: ShardHistory(1, earlier, 1, (ReplicaSet(1, earlier, 1),))}

    def info_of(node):
        return PeerInfo(0, histories, {0: ShardSummary(rows=7)} if node in earlier else {})

    router, answers = entered(layout, 2), []
    peer(router, info_of)
    router.receive(router.fence, GetStats(), answers.append)
    queries = dict(calls(router))
    assert queries.keys() == {*replicas, *earlier}
    for node, call in queries.items():
        call.respond(info_of(node))
    router.run(0)
    assert (answers[0].counts["recovering"], answers[0].counts["objects"]) == (1, 7)
    router.close()


def test_a_new_node_whose_peers_answer_late_does_not_read_the_whole_epoch_log():
    layout = Layout([StorageMember(node, "", 1) for node in IDS[:3]], 3, shards=1)
    router = entered(layout, 100_000)
    queries = dict(calls(router))
    queries.pop(router.node).respond(EMPTY)
    calls(router, PEERING_WAIT_S)
    assert router.jobs == []
    history = ShardHistory(99_999, tuple(queries), 99_999, (ReplicaSet(99_999, tuple(queries), 99_999),))
    for call in queries.values():
        call.respond(PeerInfo(0, {0: history}, {}))
    peer(router, None)
    assert router.term_state.primary.shards[0].plan and router.jobs == []
    router.close()


def test_a_client_that_waits_long_keeps_few_connections_to_daemons(monkeypatch):
    """With one to each storage node as well, they would exceed the usual limit of 1,024 descriptors."""
    nodes = [Node(address=f"daemon {node}", store_address=f"store {node}") for node in IDS]
    info = ClusterInfo(status=STATUS_RUNNING, node=nodes[0], last=Epoch(members=nodes[:1]))
    shard_map, connected = ShardMap(fence=1, nodes=nodes, primaries=[0]), set()

    class Connection:
        def __init__(self, address, _credentials):
            self.address = address
            connected.add(address)

        def stub(self, _kind):
            return SimpleNamespace(Info=lambda _: info, Map=lambda _, timeout: asyncio.sleep(0, shard_map))

        async def answer(self, reply, _timeout):
            return reply

        async def close(self):
            connected.remove(self.address)

    async def wait_long():
        routes = store_routes.Routes([nodes[0].address], object(), 1)
        for _ in range(100):
            await routes.refresh()
            assert nodes[0].address in connected
            assert sum(address.startswith("daemon") for address in connected) < 64
        await routes.close()

    monkeypatch.setattr(store_routes, "Connection", Connection)
    asyncio.run(wait_long())
    assert not connected

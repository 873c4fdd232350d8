"""Simulated hosts under a stand-in for the group, which promises only one history.

It tells members of a term late, and leaves those that it has dropped serving in their old one.
"""

from sheepgroup.rpc import group_pb2 as group
from sheepgroup.store.core import stats
from sheepgroup.store.core.peering import Term
from sheepgroup.store.messages import Stats
from sheepgroup.store.placement import Layout, StorageMember
from simulators.store.clients import Clients
from simulators.store.host import Environment, Host


class Cluster:
    def __init__(self, env: Environment, hosts: int, copies: int) -> None:
        self.env, self.world, self.copies = env, env.world, copies
        self.clients = Clients(env)
        self.hosts: list[Host] = []
        """Without those that are gone for good."""
        self.members: list[Host] = []
        self.forced_starts = 0
        self.drops_for_silence = True
        """If not, a running host that is left out has said goodbye."""
        for _ in range(hosts):
            self.add_host()

    def add_host(self) -> None:
        # The ids decide the placement.
        host = Host(self.env, f"n{len(self.env.hosts)}-{self.world.seed % 1000}")
        self.env.hosts[host.id] = host
        self.hosts.append(host)

    def new_term(self, members: list[Host], removed: tuple[str, ...] = (), *, forced: bool = False) -> None:
        self.forced_starts += forced
        rejoined = [host.id for host in self.members if host in members and not host.joined]
        # One that has stopped or crashed is seen to be gone. One that still runs may have been silent.
        left_out = [host.id for host in self.members if host not in members and host.up]
        silent = left_out if self.drops_for_silence else []
        joined = [host.id for host in self.hosts if host in members and host not in self.members]
        self.members = [host for host in self.hosts if host in members]
        storage_members = [StorageMember(host.id, host.zone, host.weight) for host in self.members]
        layout, names = (
            Layout(storage_members, self.copies, self.env.shards),
            {member.id: member.id for member in storage_members},
        )
        term = Term(len(self.env.log) + 1, self.forced_starts, layout, names, removed)
        self.env.log.append(term)
        self.env.epochs.append(
            group.Epoch(
                term=term.number,
                forced_starts=term.forced_starts,
                members=[
                    group.Node(id=node, name=node, store_address=node, zone=zone, weight=weight)
                    for node, zone, weight in storage_members
                ],
                changes=[
                    *(group.Change(id=node, kind="joined") for node in joined),
                    *(group.Change(id=node, kind="rejoined") for node in rejoined),
                    *(group.Change(id=node, kind="silent") for node in silent),
                    *(group.Change(id=node, kind="removed") for node in removed),
                ],
                start=group.START_FORCED if forced else group.START_NONE,
                copies=self.copies,
            )
        )
        self.env.monitor.begin_term(self.env.epochs[-1])
        self.world.note(
            "term %d, forced %d: %s, removed %s", term.number, term.forced_starts, storage_members, removed
        )
        for host in self.members:
            host.admit(term)

    def without(self, host: Host) -> list[Host]:
        """The members that are left, or else the other hosts."""
        return [each for each in self.members if each is not host] or [h for h in self.hosts if h is not host]

    def finish_operations(self) -> None:
        self.world.run(10, lambda: not self.clients.open)

    def health(self, without: str = "") -> Stats | None:
        """What `Store.Health` gives, if the members answer and have all peered."""
        answers: list[object] = []
        fence = self.env.log[-1].fence
        self.clients.call(
            self.members[0], fence, lambda d: stats.cluster_stats(d.primary, without), answers.append
        )
        self.world.run(1, lambda: bool(answers))
        total = answers[0] if answers else None
        return total if isinstance(total, Stats) and not total.counts.get("peering") else None

"""Finds the storage nodes that this one needs and cannot reach. An idle connection would never show that."""

from sheepgroup.store.core.primary import Primary
from sheepgroup.store.messages import CheckSpace

PING_EVERY_S = 1.0
ROUNDS_BEFORE_COMPLAINT = 2


class Pings:
    def __init__(self, primary: Primary) -> None:
        self._primary = primary
        self._waited_rounds: dict[str, int] = {}
        """For each unanswered ping. It counts rounds and not seconds, so that a node which was stalled
        itself does not blame its peers when it wakes."""

    def unreachable(self) -> list[str]:
        return sorted(n for n, rounds in self._waited_rounds.items() if rounds >= ROUNDS_BEFORE_COMPLAINT)

    async def run(self) -> None:
        tasks = self._primary.tasks
        while True:
            await tasks.sleep(PING_EVERY_S)
            for node in self._waited_rounds:
                self._waited_rounds[node] += 1
            if self.unreachable():
                self._primary.note_change()
            for node in sorted(self._needed_nodes() - self._waited_rounds.keys()):
                self._waited_rounds[node] = 0
                tasks.spawn(self._ping(node))

    def _needed_nodes(self) -> set[str]:
        """Not all members, or the pings would grow with the square of the cluster."""
        primary = self._primary
        # Every listing asks every member, so each must be probed by someone, even if it has no shard.
        nodes = {min(primary.members, key=lambda node: (node <= primary.node, node))}
        for shard in primary.shards.values():
            nodes.update(shard.plan.sources if shard.plan else shard.replicas)
        if primary.shards:
            nodes.update(node for node in primary.members if node not in primary.infos)
        return nodes - {primary.node}

    async def _ping(self, node: str) -> None:
        await self._primary.ask_until_answered(node, CheckSpace())
        if self._waited_rounds.pop(node) >= ROUNDS_BEFORE_COMPLAINT:
            self._primary.note_change()

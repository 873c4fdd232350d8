"""Simulated clients, which retry as store.proto says and write down what they see."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from zlib import crc32

from sheepgroup.store.core import listing
from sheepgroup.store.core.keys import KeyState
from sheepgroup.store.core.router import TermState
from sheepgroup.store.core.tasks import Respond, Task
from sheepgroup.store.core.writes import Write
from sheepgroup.store.messages import Failure, Refusal, Row, Rows
from sheepgroup.store_protocol import shard_of
from sheepgroup.testing.linearizability import ANY, Operation, Value
from simulators.store.host import Environment, Host

_ATTEMPTS = 5
_GIVE_UP_S = 0.6


class Clients:
    def __init__(self, env: Environment) -> None:
        self.history: list[Operation] = []
        self.open = 0
        self.has_latest_map = False
        self._env, self._world = env, env.world
        self._values = itertools.count(1)
        self._last_seen: dict[str, tuple[Value, bytes]] = {}
        self._retried: list[Operation] = []
        self._answered: list[tuple[Operation, int]] = []

    def abandon(self, fences: set[int]) -> None:
        """What was answered in these terms is given up, by a start that is forced from before them."""
        for operation, fence in self._answered:
            if fence in fences:
                operation.outcome, operation.ended = "unknown", math.inf
        self._last_seen.clear()

    def allow_for_loss(self, may_be_lost: Callable[[str], object]) -> None:
        """With the attempt that was acknowledged gone, an earlier one may take effect, as another version."""
        lost = [each for each in self._retried if may_be_lost(each.key)]
        self._retried = [each for each in self._retried if not may_be_lost(each.key)]
        self.history += [replace(each, ended=math.inf, outcome="unknown") for each in lost]
        self._last_seen = {key: seen for key, seen in self._last_seen.items() if not may_be_lost(key)}

    def version_seen(self, key: str) -> bytes:
        return self._last_seen.get(key, (None, b""))[1]

    def random_operation(self, key: str) -> None:
        chance = self._world.random.random()
        if chance < 0.45:
            self.get(key)
        else:
            self.write(key, delete=chance > 0.85, conditional=self._world.random.random() < 0.4)

    def get(self, key: str) -> None:
        self._begin(Operation(key, "get", self._world.now), None)

    def write(self, key: str, *, delete: bool = False, conditional: bool = False) -> None:
        value = next(self._values)
        expected, version = self._last_seen.get(key, (None, b"")) if conditional else (ANY, None)
        write = Write(key, b"%d" % value, delete, if_version=version)
        if not delete and self._world.random.random() < 0.3:
            write.file, write.size, write.crc32 = write.id, 1 << 20, value
        elif not delete:
            write.data, write.size, write.crc32 = write.id, len(write.id), crc32(write.id)
        began = self._world.now
        self._begin(
            Operation(key, "delete" if delete else "put", began, None if delete else value, expected), write
        )

    def _begin(self, operation: Operation, write: Write | None) -> None:
        self.history.append(operation)
        self.open += 1
        self._attempt(operation, write, 1)

    def _route(self, key: str) -> tuple[Host, int]:
        """Unless `has_latest_map` is set, by the map of any node, which may be long out of date."""
        hosts, term = self._env.hosts, self._env.log[-1]
        if self.has_latest_map:
            return hosts[term.layout.primaries[shard_of(key, self._env.shards)]], term.fence
        maps = [
            host.router.term_state.primary for host in hosts.values() if host.up and host.router.term_state
        ]
        if not maps:
            return next(iter(hosts.values())), 0
        known = self._world.random.choice(maps)
        return hosts[known.layout.primaries[shard_of(key, self._env.shards)]], known.fence

    def call(self, host: Host, fence: int, work: Callable[[TermState], Task], respond: Respond) -> None:
        self._env.call("client", host, lambda back: host.router.start(fence, work, back), respond)

    def _attempt(self, operation: Operation, write: Write | None, number: int) -> None:
        host, fence = self._route(operation.key)
        clock = host.router.term_state.primary.clock if host.router.term_state else bytes(12)
        if write and write.file and host.up:
            host.disk.replica.staged[write.file] = write.size, write.crc32
            write = replace(write, uploaded_to=host.id)
        over = False

        def answered(result: object) -> None:
            nonlocal over
            if over:
                return
            over, again = True, write
            self._world.note("%s, attempt %d at %s: %s", operation, number, host.id, result)
            failure = result.failure if isinstance(result, Refusal) else None
            if failure not in (Failure.RETRY, Failure.MOVED) or number == _ATTEMPTS:
                self.open -= 1
                self._end(operation, result)
                self._answered.append((operation, fence))
                if write and write.retry_after:
                    self._retried.append(operation)
                return
            if write and failure == Failure.RETRY:
                again = replace(write, retry_after=min(write.retry_after or clock, clock))
            self._world.after(
                self._world.random.random() * 0.05 * number, self._attempt, operation, again, number + 1
            )

        def deliver(respond: Respond) -> None:
            if write:
                host.router.write(fence, replace(write), respond)
            else:
                host.router.get(fence, operation.key, True, respond)

        self._env.call("client", host, deliver, answered)
        self._world.after(_GIVE_UP_S, answered, Refusal(Failure.RETRY, "No answer."))

    def _end(self, operation: Operation, result: object) -> None:
        if isinstance(result, KeyState):
            assert result.row
            operation.value = result.row.crc32 if result.row.file else int(result.data or b"")
            operation.outcome, self._last_seen[operation.key] = "ok", (operation.value, result.row.version)
        elif isinstance(result, Row):
            version = b"" if operation.kind == "delete" else result.version
            operation.outcome, self._last_seen[operation.key] = "ok", (operation.value, version)
        elif isinstance(result, Refusal) and result.failure == Failure.NOT_FOUND:
            operation.outcome = "ok" if operation.kind == "get" else "not found"
            self._last_seen.pop(operation.key, None)
        elif isinstance(result, Refusal) and result.failure == Failure.CONFLICT:
            operation.outcome = "conflict"
        else:
            return
        operation.ended = self._world.now

    def list(self, done: Callable[[list[str]], None], after: str = "", keys: tuple[str, ...] = ()) -> None:
        """Calls `done` only if every page was served."""

        def answered(page: object) -> None:
            if isinstance(page, Rows):
                found = (*keys, *(row.key for row in page.rows))
                self.list(done, page.through, found) if page.through else done([*found])

        self.call(
            *self._route("any"),
            lambda term_state: listing.list_page(term_state.primary, "", after, 4),
            answered,
        )

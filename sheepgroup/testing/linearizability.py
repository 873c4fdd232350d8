"""Checks that a history of gets, puts and deletes is linearizable, key by key.

It knows nothing of the store: it searches for an order in which one plain variable would have given the same
answers (Wing and Gong's search, with Lowe's cache). Each put must write a value of its own.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

Value = Hashable
"""None means that there is no object."""

ANY: Value = "any value"
_UNSEEN: Value = "a value that nobody saw"


@dataclass(slots=True)
class Operation:
    key: str
    kind: Literal["get", "put", "delete"]
    began: float
    value: Value = None
    """What a put writes, or a get has returned."""
    expected: Value = ANY
    """What a conditional write must find."""
    ended: float = math.inf
    outcome: Literal["ok", "conflict", "not found", "unknown"] = "unknown"
    """An unknown write may take effect at any time after it began, or never."""

    def __str__(self) -> str:
        condition = "" if self.expected is ANY else f" if {self.expected!r}"
        return f"{self.began:.4f}..{self.ended:.4f} {self.kind} {self.value!r}{condition}: {self.outcome}"


class NotLinearizable(AssertionError):
    pass


def _outcome(operation: Operation, state: Value) -> str:
    if operation.kind == "get":
        return "ok" if state == operation.value else "wrong"
    if operation.expected is not ANY and operation.expected != state:
        return "conflict"
    return "not found" if operation.kind == "delete" and state is None else "ok"


def _writes(operation: Operation) -> bool:
    return operation.kind != "get" and operation.outcome == "ok"


_Position = tuple[int, frozenset[int], frozenset[int], Value]
"""The first operation that is not yet placed, the later ones that are, the unknown ones used, the state."""


class _Search:
    def __init__(self, operations: list[Operation]) -> None:
        operations.sort(key=lambda operation: operation.began)
        self.known = [each for each in operations if each.outcome != "unknown"]
        self._unknown = [each for each in operations if each.outcome == "unknown" and each.kind != "get"]
        self._seen = {each.value for each in self.known if each.kind == "get"}
        self._seen |= {None, *(each.expected for each in operations)}
        self.furthest = 0

    def succeeds(self) -> bool:
        start: _Position = (0, frozenset(), frozenset(), None)
        tried, stack = {start}, [iter([start])]
        while stack:
            if (position := next(stack[-1], None)) is None:
                stack.pop()
            elif position[0] == len(self.known):
                return True
            elif position is start or position not in tried:
                tried.add(position)
                self.furthest = max(self.furthest, position[0])
                stack.append(self._steps(position))
        return False

    def _after(self, operation: Operation) -> Value:
        if operation.kind == "delete":
            return None
        return operation.value if operation.value in self._seen else _UNSEEN

    def _steps(self, position: _Position) -> Iterator[_Position]:
        first, placed, used, state = position
        candidates, horizon = [], math.inf
        for index in range(first, len(self.known)):
            if self.known[index].began > horizon:
                break
            if index not in placed:
                candidates.append(index)
                horizon = min(horizon, self.known[index].ended)
        fitting = [i for i in candidates if _outcome(self.known[i], state) == self.known[i].outcome]
        # What fits and changes nothing can never be better placed later.
        if reads := [index for index in fitting if not _writes(self.known[index])]:
            yield self._place(reads[0], first, placed, used, state)
            return
        for index in sorted(fitting, key=lambda index: self.known[index].ended):
            yield self._place(index, first, placed, used, state)
        # An unknown write need only ever be placed just before something that does not fit without it.
        for now_used, now in self._detours(used, state, horizon, frozenset([state])):
            for index in candidates:
                if index not in fitting and _outcome(self.known[index], now) == self.known[index].outcome:
                    yield self._place(index, first, placed, now_used, now)

    def _detours(
        self, used: frozenset[int], state: Value, horizon: float, passed: frozenset[Value]
    ) -> Iterator[tuple[frozenset[int], Value]]:
        alike = set()
        for index, operation in enumerate(self._unknown):
            if operation.began > horizon:
                break
            after = self._after(operation)
            needless = after in passed or (len(passed) > 1 and operation.expected is ANY)
            if index in used or needless or (operation.expected, after) in alike:
                continue
            if _outcome(operation, state) == "ok":
                alike.add((operation.expected, after))
                yield used | {index}, after
                yield from self._detours(used | {index}, after, horizon, passed | {after})

    def _place(
        self, index: int, first: int, placed: frozenset[int], used: frozenset[int], state: Value
    ) -> _Position:
        placed |= {index}
        while first in placed:
            placed, first = placed - {first}, first + 1
        return first, placed, used, self._after(self.known[index]) if _writes(self.known[index]) else state


def check_history(history: Iterable[Operation]) -> None:
    """Raises `NotLinearizable`, with the operations around the first that fits in no order."""
    by_key = defaultdict(list)
    for operation in history:
        by_key[operation.key].append(operation)
    for key, operations in by_key.items():
        search = _Search(operations)
        if not search.succeeds():
            stuck = search.known[search.furthest]
            place = next(index for index, each in enumerate(operations) if each is stuck)
            lines = [
                f"{'>' if each is stuck else ' '} {each}"
                for each in operations[max(place - 15, 0) : place + 10]
            ]
            raise NotLinearizable("\n".join([f"No order explains the history of {key!r}:", *lines]))

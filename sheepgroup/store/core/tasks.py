"""Runs coroutines without an event loop: they go on when they are given an answer or a later time."""

import heapq
import itertools
from collections import deque
from collections.abc import Callable, Coroutine, Generator, Iterable, Mapping
from typing import Any

from sheepgroup.store.messages import Failure, Message, Refusal, Refused, Request

Respond = Callable[[Any], None]
Send = Callable[[str, Request[Any], Respond], None]

TERM_ENDED = Refusal(Failure.RETRY, "The members of the cluster changed.")


class Promise[T]:
    """A value that comes later. Only the first `keep` counts."""

    __slots__ = ("_ready", "_waiters", "kept", "value")
    value: T

    def __init__(self, tasks: Tasks) -> None:
        self._ready = tasks._ready
        self._waiters: list[Task] = []
        self.kept = False

    def keep(self, value: T) -> None:
        if not self.kept:
            self.kept, self.value = True, value
            self._ready.extend(self._waiters)

    def __await__(self) -> Generator[Promise[T], None, T]:
        if not self.kept:
            yield self
        return self.value


Task = Coroutine[Any, None, Any]


class Signal:
    """Tells those who wait that something has changed, so that they look again."""

    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self._waiting: list[Promise[None]] = []

    def fire(self) -> None:
        waiting, self._waiting = self._waiting, []
        for promise in waiting:
            promise.keep(None)

    async def wait(self, until: float | None = None) -> None:
        promise = Promise[None](self._tasks) if until is None else self._tasks.alarm(until)
        self._waiting.append(promise)
        await promise
        if promise in self._waiting:
            self._waiting.remove(promise)


class Tasks:
    """The coroutines of one term. `send` must see to it that each request is answered once."""

    def __init__(self, send: Send, now: float) -> None:
        self.now = now
        self._send = send
        self._ready: deque[Task] = deque()
        self._running: dict[Task, Respond | None] = {}
        self._alarms: list[tuple[float, int, Promise[None]]] = []
        self._order = itertools.count()
        self._queues: dict[object, deque[Promise[None]]] = {}

    def spawn(self, task: Task, respond: Respond | None = None) -> None:
        """`respond` gets the result, or the refusal that the task raised."""
        self._running[task] = respond
        self._ready.append(task)

    def run(self, now: float) -> float | None:
        """Runs all that can run, and says when it next wants to be called."""
        self.now = now
        alarms, ready = self._alarms, self._ready
        while alarms and alarms[0][0] <= now:
            heapq.heappop(alarms)[2].keep(None)
        while ready:
            task = ready.popleft()
            try:
                task.send(None)._waiters.append(task)
                continue
            except StopIteration as stop:
                result = stop.value
            except Refused as refused:
                result = refused.refusal
            if respond := self._running.pop(task):
                respond(result)
        while alarms and alarms[0][2].kept:
            heapq.heappop(alarms)
        return alarms[0][0] if alarms else None

    def close(self) -> None:
        running, self._running = self._running, {}
        for task, respond in running.items():
            task.close()
            if respond:
                respond(TERM_ENDED)

    def alarm(self, time: float) -> Promise[None]:
        promise: Promise[None] = Promise(self)
        heapq.heappush(self._alarms, (time, next(self._order), promise))
        return promise

    def sleep(self, seconds: float) -> Promise[None]:
        return self.alarm(self.now + seconds)

    async def poll[T](self, requests: Mapping[str, Request[T]]) -> dict[str, T | Refusal]:
        """Asks each node, and waits for every answer."""
        return await self._gather({node: self.post(node, request) for node, request in requests.items()})

    async def ask_each[T](self, nodes: Iterable[str], request: Request[T]) -> dict[str, T]:
        return granted(await self._gather({node: self.post(node, request) for node in nodes}))

    async def ask[T](self, node: str, request: Request[T]) -> T:
        answer = await self.post(node, request)
        if isinstance(answer, Refusal):
            raise Refused(answer.failure, answer.reason)
        return answer

    def post[T](self, node: str, request: Request[T]) -> Promise[T | Refusal]:
        promise: Promise[T | Refusal] = Promise(self)
        self._send(node, request, promise.keep)
        return promise

    async def join[T](self, tasks: Iterable[Coroutine[Any, None, T]]) -> list[T | Refusal]:
        promises = []
        for task in tasks:
            promises.append(Promise[T | Refusal](self))
            self.spawn(task, promises[-1].keep)
        return [await promise for promise in promises]

    @staticmethod
    async def _gather[T](promises: dict[str, Promise[T]]) -> dict[str, T]:
        return {node: promise.value if promise.kept else await promise for node, promise in promises.items()}

    async def holding[T](self, name: object, work: Callable[[], Coroutine[Any, None, T]]) -> T:
        """Does the work when all that came earlier under this name is done."""
        if (queue := self._queues.get(name)) is None:
            queue = self._queues[name] = deque()
        else:
            queue.append(Promise(self))
            await queue[-1]
        try:
            return await work()
        finally:
            if queue:
                queue.popleft().keep(None)
            else:
                del self._queues[name]


def granted(answers: dict[str, Any]) -> dict[str, Any]:
    """The answers, if none is a refusal."""
    answer: Message
    for answer in answers.values():
        if type(answer) is Refusal:
            raise Refused(answer.failure, answer.reason)
    return answers

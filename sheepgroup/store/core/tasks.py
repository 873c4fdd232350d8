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


class Future[T]:
    """A value that comes later. Only the first `set_result` counts."""

    __slots__ = ("_ready", "_waiters", "done", "value")
    value: T

    def __init__(self, tasks: Tasks) -> None:
        self._ready = tasks._ready
        self._waiters: list[Task] = []
        self.done = False

    def set_result(self, value: T) -> None:
        if not self.done:
            self.done, self.value = True, value
            self._ready.extend(self._waiters)

    def __await__(self) -> Generator[Future[T], None, T]:
        if not self.done:
            yield self
        return self.value


Task = Coroutine[Any, None, Any]


class Signal:
    """Tells those who wait that something has changed, so that they look again."""

    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self._waiting: list[Future[None]] = []

    def fire(self) -> None:
        waiting, self._waiting = self._waiting, []
        for future in waiting:
            future.set_result(None)

    async def wait(self, until: float | None = None) -> None:
        future = Future[None](self._tasks) if until is None else self._tasks.sleep_until(until)
        self._waiting.append(future)
        await future
        if future in self._waiting:
            self._waiting.remove(future)


class Tasks:
    """The coroutines of one term. `send` must see to it that each request is answered once."""

    def __init__(self, send: Send, now: float) -> None:
        self.now = now
        self._send = send
        self._ready: deque[Task] = deque()
        self._running: dict[Task, Respond | None] = {}
        self._timers: list[tuple[float, int, Future[None]]] = []
        self._order = itertools.count()
        self._queues: dict[object, deque[Future[None]]] = {}

    def spawn(self, task: Task, respond: Respond | None = None) -> None:
        """`respond` gets the result, or the refusal that the task raised."""
        self._running[task] = respond
        self._ready.append(task)

    def run(self, now: float) -> float | None:
        """Runs all that can run, and says when it next wants to be called."""
        self.now = now
        timers, ready = self._timers, self._ready
        while timers and timers[0][0] <= now:
            heapq.heappop(timers)[2].set_result(None)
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
        while timers and timers[0][2].done:
            heapq.heappop(timers)
        return timers[0][0] if timers else None

    def close(self) -> None:
        running, self._running = self._running, {}
        for task, respond in running.items():
            task.close()
            if respond:
                respond(TERM_ENDED)

    def sleep_until(self, time: float) -> Future[None]:
        future: Future[None] = Future(self)
        heapq.heappush(self._timers, (time, next(self._order), future))
        return future

    def sleep(self, seconds: float) -> Future[None]:
        return self.sleep_until(self.now + seconds)

    async def poll[T](self, requests: Mapping[str, Request[T]]) -> dict[str, T | Refusal]:
        """Asks each node, and waits for every answer."""
        return await self._gather({node: self.post(node, request) for node, request in requests.items()})

    async def ask_each[T](self, nodes: Iterable[str], request: Request[T]) -> dict[str, T]:
        return raise_if_refused(await self._gather({node: self.post(node, request) for node in nodes}))

    async def ask[T](self, node: str, request: Request[T]) -> T:
        answer = await self.post(node, request)
        if isinstance(answer, Refusal):
            raise Refused(answer.failure, answer.reason)
        return answer

    def post[T](self, node: str, request: Request[T]) -> Future[T | Refusal]:
        future: Future[T | Refusal] = Future(self)
        self._send(node, request, future.set_result)
        return future

    async def join[T](self, tasks: Iterable[Coroutine[Any, None, T]]) -> list[T | Refusal]:
        futures = []
        for task in tasks:
            futures.append(Future[T | Refusal](self))
            self.spawn(task, futures[-1].set_result)
        return [await future for future in futures]

    @staticmethod
    async def _gather[T](futures: dict[str, Future[T]]) -> dict[str, T]:
        return {node: future.value if future.done else await future for node, future in futures.items()}

    async def with_lock[T](self, name: object, work: Callable[[], Coroutine[Any, None, T]]) -> T:
        """Does the work while holding the lock of this name. Those who wait for it are served in order."""
        if (queue := self._queues.get(name)) is None:
            queue = self._queues[name] = deque()
        else:
            queue.append(Future(self))
            await queue[-1]
        try:
            return await work()
        finally:
            if queue:
                queue.popleft().set_result(None)
            else:
                del self._queues[name]


def raise_if_refused(answers: dict[str, Any]) -> dict[str, Any]:
    """Returns the answers, or raises the first that is a refusal."""
    answer: Message
    for answer in answers.values():
        if type(answer) is Refusal:
            raise Refused(answer.failure, answer.reason)
    return answers

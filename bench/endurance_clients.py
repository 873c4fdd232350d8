"""The load of the endurance run. Each client checks what it is told, and fails on what cannot be true."""

import random
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from sheepgroup.client import Client
from sheepgroup.client.store import StoreClient
from sheepgroup.errors import NotFound, TimedOut, Unavailable

KEYS_EACH = 40
SIZES = (0, 100, 100, 4096, 4096, 200_000)


class Register:
    """One key that one client uses, one call at a time. None is its value while it does not exist."""

    def __init__(self, key: str) -> None:
        self.key = key
        self._value: int | None = None
        self._unanswered = Counter[int | None]()
        """Writes that got no answer. Each may take effect once, at any later time, or never."""

    def write(self, value: int | None, send: Callable[[], object]) -> None:
        self._unanswered[value] += 1
        send()
        self._unanswered -= Counter([value])
        self._value = value

    def read(self, value: int | None) -> None:
        if value != self._value:
            assert self._unanswered[value], f"{self.key} was read as {value}, after {self._value}"
            self._unanswered -= Counter([value])
            self._value = value


def content_of(value: int) -> bytes:
    source = random.Random(value)
    return b"%d\n" % value + source.randbytes(source.choice(SIZES))


class ObjectUser:
    def __init__(self, name: str, stores: list[StoreClient]) -> None:
        self.registers = [Register(f"{name}/{number}") for number in range(KEYS_EACH)]
        self._stores = stores

    def step(self) -> None:
        register, store, dice = random.choice(self.registers), random.choice(self._stores), random.random()
        if dice < 0.4:
            value = random.getrandbits(62)
            register.write(value, lambda: store.put(register.key, content_of(value)))
        elif dice < 0.5:
            register.write(None, lambda: _delete(store, register.key))
        else:
            self.read(register, store)

    @staticmethod
    def read(register: Register, store: StoreClient) -> None:
        try:
            content = store.get(register.key)
        except NotFound:
            return register.read(None)
        value = int(content.partition(b"\n")[0])
        assert content == content_of(value), f"{register.key} holds bytes that nobody wrote"
        return register.read(value)


def _delete(store: StoreClient, key: str) -> None:
    with suppress(NotFound):
        store.delete(key)


class LockUsers:
    """Any number of threads may step."""

    def __init__(self, clients: list[Client]) -> None:
        self._clients = clients
        self._holds: list[tuple[float, float, int]] = []

    def step(self) -> None:
        lock = random.choice(self._clients).acquire("endurance", wait=2)
        try:
            began = time.monotonic()
            time.sleep(random.uniform(0, 0.05))
        finally:
            lock.release()
        # `valid_until` is now the release, or the end of the lease if that came first.
        if began < lock.valid_until:
            self._holds.append((began, lock.valid_until, lock.token))

    def check(self) -> None:
        check_holds(self._holds)


def check_holds(holds: list[tuple[float, float, int]]) -> None:
    """Each hold is its start, its end and its token."""
    last_end, last_token = 0.0, 0
    for began, end, token in sorted(holds):
        assert began >= last_end, f"The holders of the tokens {last_token} and {token} overlapped"
        assert token > last_token, f"The token {token} was granted after {last_token}"
        last_end, last_token = end, token


class Listener:
    """Follows one node through its restarts."""

    def __init__(self, client: Client, stop: threading.Event) -> None:
        self.served: set[tuple[int, bytes]] = set()
        self._client = client
        self._stop = stop
        self._last: dict[bytes, int] = {}

    def step(self) -> None:
        with self._client.watch(notes=True) as events, suppress(StopIteration):
            while not self._stop.is_set():
                with suppress(TimedOut):
                    event = events.next(1)
                    if event.HasField("epoch"):
                        self.served.add((event.epoch.term, event.epoch.hash))
                    for payload in event.notes.payloads:
                        self.hear(payload)

    def hear(self, payload: bytes) -> None:
        run, number = payload.split()
        assert int(number) > self._last.get(run, -1), f"The message {payload!r} came twice, or late"
        self._last[run] = int(number)


class Talker:
    """Numbers its messages. One that got no answer may yet arrive at any time, so a new run begins."""

    def __init__(self, clients: list[Client]) -> None:
        self._clients = clients
        self._run = self._number = 0

    def step(self) -> None:
        self._number += 1
        try:
            random.choice(self._clients).notify(b"%d %d" % (self._run, self._number))
        except Unavailable:
            self._run += 1
            raise


def keep_stepping(step: Callable[[], None], stop: threading.Event) -> int:
    """Returns how many steps were answered. Any error but `Unavailable` ends the whole run."""
    answered = 0
    try:
        while not stop.wait(0.02):
            with suppress(Unavailable):
                step()
                answered += 1
    finally:
        stop.set()
    return answered

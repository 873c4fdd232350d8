"""Numbered messages that flow through a cluster while a test breaks something."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

from sheepgroup.errors import Unavailable
from sheepgroup.testing.cluster_host import PATIENCE_S, wait_until


class Traffic:
    """On exit it checks that all these nodes saw the same order, with each acknowledged message once."""

    def __init__(self, cluster, numbers, sizes=(100,)):
        self._clients = {number: cluster.client(number) for number in numbers}
        self._sizes = sizes
        self._over = threading.Event()
        self._acknowledged = {number: [] for number in numbers}
        self.refused = 0

    def __enter__(self):
        self._streams = [client.watch(notes=True) for client in self._clients.values()]
        self._pool = ThreadPoolExecutor(2 * len(self._clients))
        self._readers = [self._pool.submit(self._read, stream) for stream in self._streams]
        self._senders = [self._pool.submit(self._send, number) for number in self._clients]
        return self.flows()

    def flows(self, count=4):
        """Waits until each node has had so many more messages acknowledged."""
        goals = {number: len(sent) + count for number, sent in self._acknowledged.items()}
        wait_until(
            lambda: all(len(self._acknowledged[number]) >= goal for number, goal in goals.items()),
            "messages to flow",
        )
        return self

    def __exit__(self, failure, *_):
        self._over.set()
        try:
            if not failure:
                self._check()
        finally:
            for stream in self._streams:
                stream.close()
            self._pool.shutdown()

    def _check(self):
        for sender in self._senders:
            sender.result(PATIENCE_S)
        next(iter(self._clients.values())).notify(b"end")
        first, *others = (reader.result(PATIENCE_S) for reader in self._readers)
        # A subscriber's first event is the current epoch, so all begin at the same point.
        assert all(other == first for other in others)
        for number, acknowledged in self._acknowledged.items():
            seen = [item[1] for item in first if isinstance(item, tuple) and item[0] == number]
            assert seen == sorted(set(seen)) and set(seen) >= set(acknowledged)

    def _send(self, number):
        for count, size in enumerate(itertools.cycle(self._sizes)):
            if self._over.wait(0.01):
                return
            try:
                self._clients[number].notify((b"%d %d" % (number, count)).ljust(size))
                self._acknowledged[number].append(count)
            except Unavailable:
                self.refused += 1

    @staticmethod
    def _read(stream):
        seen = []
        while True:
            event = stream.next(PATIENCE_S)
            if event.HasField("epoch"):
                seen.append(event.epoch.term)
            for payload in event.notes.payloads:
                if payload == b"end":
                    return seen
                seen.append(tuple(map(int, payload.split())))

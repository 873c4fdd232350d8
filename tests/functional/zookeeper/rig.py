"""Drivers on one event loop in this process, and a relay that can spoil their way to the server."""

import asyncio
import os
import threading
import time
import uuid
from contextlib import ExitStack, suppress

from kazoo.client import KazooClient

from sheepgroup.driver import DriverSettings, Evicted, Message, View
from sheepgroup.testing.cluster_host import Ports, wait_until
from sheepgroup_drivers.zookeeper.access import Access
from sheepgroup_drivers.zookeeper.driver import ZooKeeperDriver
from sheepgroup_drivers.zookeeper.layout import SEALED_FOLDER, Layout
from sheepgroup_drivers.zookeeper.options import ZooKeeperOptions

KEY = b"k" * 32
LONG_TIMEOUT_S = 100.0


class Listener:
    """Holds connections open, as a daemon's port does."""

    def __init__(self, port):
        self.port = port
        self.connections = set()
        self._server = None

    async def open(self):
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", self.port)

    async def _accept(self, reader, writer):
        self.connections.add(writer)
        with suppress(ConnectionError):
            await self.serve(reader, writer)
        self.connections.discard(writer)
        writer.close()

    async def serve(self, reader, writer):
        await reader.read()

    def hang_up(self):
        for writer in list(self.connections):
            writer.transport.abort()

    def close(self):
        if self._server:
            self._server.close()
        self.hang_up()


class Relay(Listener):
    def __init__(self, port, server_port):
        super().__init__(port)
        self.address = f"127.0.0.1:{port}"
        self.black_hole = False
        self.lose_answer_to = None
        """The next request that holds these bytes reaches the server; the connection breaks at its answer."""
        self._server_port = server_port

    async def serve(self, reader, writer):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self._server_port)
        doomed = False

        async def requests():
            nonlocal doomed
            with suppress(ConnectionError):
                while data := await reader.read(1 << 20):
                    if self.lose_answer_to and self.lose_answer_to in data:
                        doomed, self.lose_answer_to = self.lose_answer_to, None
                    if not self.black_hole:
                        to_server.write(data)
            to_server.close()

        forwarding = asyncio.create_task(requests())
        try:
            while data := await from_server.read(1 << 20):
                # The answer to a write names the znodes that it made.
                if doomed and b"/queue/" in data:
                    break
                if not self.black_hole and not doomed:
                    writer.write(data)
        finally:
            forwarding.cancel()
            to_server.close()


class Node:
    """Joins again whenever it is evicted."""

    def __init__(self, rig, settings):
        self.rig = rig
        self.listener = Listener(settings.port)
        self.driver = ZooKeeperDriver(settings, self._deliver, self._fail)
        self.incarnation = self.view = self.failure = None
        self.views, self.payloads, self.evictions = [], [], []

    @property
    def leased(self):
        return self.driver.lease_until() > time.monotonic()

    def join(self):
        self.incarnation = os.urandom(16)
        self.driver.join(self.incarnation)

    def send(self, *payloads):
        self.rig.do(lambda: [self.driver.send(payload) for payload in payloads])

    def wait_failure(self):
        return str(wait_until(lambda: self.failure, "a failure"))

    def _fail(self, error):
        self.failure = error

    def _deliver(self, events):
        for event in events:
            match event:
                case Message():
                    self.payloads.append(event.payload)
                case View():
                    self.view = event
                    self.views.append(event)
                case Evicted():
                    self.view = None
                    self.evictions.append(event.reason)
                    self.join()


class Rig:
    def __init__(self, server):
        self.server = server
        self.path = f"/rig-{uuid.uuid4().hex}"
        self.layout = Layout(f"{self.path}/{SEALED_FOLDER}")
        self.timeout_s = LONG_TIMEOUT_S
        self.adaptive = False
        self.ports = Ports()
        self._nodes, self._listeners = [], []
        self._resources = ExitStack()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def do(self, action, *arguments):
        async def run():
            result = action(*arguments)
            return await result if asyncio.iscoroutine(result) else result

        return asyncio.run_coroutine_threadsafe(run(), self._loop).result()

    def prepare(self, *, via=None, path=None, keys=(KEY,), port=None, listen=True, options=None):
        target = (via or self.server.address) + (path or self.path)
        name, port = f"n{len(self._nodes)}", port or self.ports.reserve()
        options = options or ZooKeeperOptions()
        settings = DriverSettings(
            target, name, "127.0.0.1", port, keys, self.timeout_s, options=options, adaptive=self.adaptive
        )
        node = Node(self, settings)
        self._nodes.append(node)
        self._listeners.append(node.listener)
        if listen:
            self.do(node.listener.open)
        self.do(node.driver.open)
        return node

    def start(self, **options):
        node = self.prepare(**options)
        self.do(node.join)
        return node

    def form(self, size, **options):
        """The oldest first."""
        nodes = [self.prepare(**options) for _ in range(size)]
        self.do(lambda: [node.join() for node in nodes])
        view = self.gather(*nodes)
        return sorted(nodes, key=lambda node: view.members.index(node.incarnation))

    def gather(self, *nodes):
        def shared():
            view = nodes[0].view
            whole = view and set(view.members) == {node.incarnation for node in nodes}
            return whole and all(node.view == view and node.leased for node in nodes) and view

        return wait_until(shared, lambda: f"one view: {[(n.view, n.evictions, n.failure) for n in nodes]}")

    def exchange(self, *nodes):
        """Waits until all have heard a new message from each."""
        words = [uuid.uuid4().bytes for _ in nodes]
        for node, word in zip(nodes, words, strict=True):
            node.send(word)
        wait_until(lambda: all(set(words) <= set(node.payloads) for node in nodes), "the messages")

    @staticmethod
    async def leave_together(nodes):
        await asyncio.gather(*(node.driver.leave() for node in nodes))

    def relay(self):
        relay = Relay(self.ports.reserve(), self.server.port)
        self._listeners.append(relay)
        self.do(relay.open)
        return relay

    def client(self, keys=(KEY,), **options):
        logins = Access(keys, self.path).logins
        client = KazooClient(self.server.address, timeout=LONG_TIMEOUT_S, auth_data=logins, **options)
        client.start(timeout=60)
        self._resources.callback(client.close)
        self._resources.callback(client.stop)
        return client

    def close(self):
        async def close_all():
            await asyncio.gather(*(node.driver.close() for node in self._nodes))
            for listener in self._listeners:
                listener.close()
            if others := asyncio.all_tasks() - {asyncio.current_task()}:
                await asyncio.wait(others, timeout=10)

        self._resources.close()
        self.do(close_all)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self.ports.close()


def znodes(client, path):
    """All paths from this one down, but for those that vanish meanwhile."""
    found = [path]
    for parent in found:
        result = client.get_children_async(parent)
        result.wait()
        found += [f"{parent}/{name}" for name in result.value or ()]
    return found

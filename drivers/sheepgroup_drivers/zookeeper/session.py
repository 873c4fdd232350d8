"""One ZooKeeper session, as coroutines on the event loop. Nothing else touches kazoo's client or thread."""

import asyncio
import contextlib
import re
import socket
import ssl
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

from kazoo import exceptions
from kazoo.client import KazooClient
from kazoo.protocol.states import KazooState, KeeperState
from msgspec import Struct

from sheepgroup.driver import DriverError
from sheepgroup_drivers.zookeeper.access import Access, Acl
from sheepgroup_drivers.zookeeper.hooks import ConnectionLog, OneThreadHandler
from sheepgroup_drivers.zookeeper.options import Target

ANY_VERSION = -1
MAX_CALLS = 64
"""kazoo blocks its caller once a few hundred requests wait for its thread."""
THROTTLED_S = 0.02
"""The pause that a server under heavy load asks for, when it puts a request off."""
RECONNECT = {"max_tries": -1, "delay": 0.02, "max_delay": 0.25}
LOGIN_ERRORS = (
    exceptions.AuthFailedError,
    exceptions.SessionClosedRequireSaslError,
    exceptions.SASLException,
)


class IncarnationEnded(Exception):
    """This incarnation cannot go on, though the next one may. The text is a sentence that says why."""


class DataLost(IncarnationEnded):
    """The server has lost something that it had acknowledged, so the whole group must end."""


class LoginRefused(IncarnationEnded):
    """The server refused the login, or died in the middle of it, which looks the same."""


class Interrupted(Exception):
    """The connection was lost, or the server is busy: the request may or may not have been carried out."""


class Stat(Protocol):
    czxid: int
    ctime: int
    mzxid: int
    mtime: int
    pzxid: int
    version: int
    cversion: int
    numChildren: int


class Znode(NamedTuple):
    data: bytes
    stat: Stat


class Create(Struct, frozen=True):
    path: str
    data: bytes
    acl: Acl
    ephemeral: bool = False
    sequence: bool = False


class Put(Struct, frozen=True):
    path: str
    data: bytes
    version: int = ANY_VERSION


class Check(Struct, frozen=True):
    path: str
    version: int = ANY_VERSION


class Delete(Struct, frozen=True):
    path: str


Step = Create | Put | Check | Delete


class Outcome(NamedTuple):
    results: list[Any]
    failed: Step | None
    """The step whose znode was missing, there already, or of another version. Then none was carried out."""


class Wakeup:
    """An event that clears itself. As a ZooKeeper watch, it is also set when the connection is lost."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._event = asyncio.Event()
        self.set = self._event.set

    def __call__(self, _: object) -> None:
        _post(self._loop, self.set)

    async def wait(self, timeout_s: float | None = None) -> bool:
        """Returns whether it was set since the last wait; False after the timeout."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._event.wait()
        woken = self._event.is_set()
        self._event.clear()
        return woken


def _post(loop: asyncio.AbstractEventLoop, action: Callable[..., object], *arguments: object) -> None:
    # kazoo's thread may outlive the loop, while it waits for a server that does not answer.
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(action, *arguments)


def _set_result(future: asyncio.Future[Any], result: Any) -> None:
    if not future.done():
        future.set_result(result)


class Session:
    """Calls wait for a connection, and are repeated if it is lost: each write must be safe to repeat."""

    def __init__(
        self,
        target: Target,
        access: Access,
        timeout_s: float,
        client_arguments: Mapping[str, Any],
        on_trouble: Callable[[str, bool], None],
    ) -> None:
        """`on_trouble` takes why there is no connection, or nothing, and whether a setting is to blame."""
        self.target = target
        self.interruptions = 0
        self.verify: Callable[[], Awaitable[None]] | None = None
        """Runs after a lost connection, before any other call, and raises if the server is not the same."""
        self._loop = asyncio.get_running_loop()
        self._on_trouble = on_trouble
        self._verified = 0
        self._verifying: asyncio.Task[Any] | None = None
        self._verification = asyncio.Lock()
        self._connected = asyncio.Event()
        self._ending: asyncio.Future[Exception] = self._loop.create_future()
        self._calls = asyncio.Semaphore(MAX_CALLS)
        self._server_count = len(target.servers.split(","))
        self._rejections = 0
        self._handler = OneThreadHandler(timeout_s / self._server_count, self._end)
        self._log = ConnectionLog(self._on_failure)
        self._client = KazooClient(
            target.servers,
            timeout_s,
            handler=self._handler,
            logger=self._log,
            auth_data=access.logins,
            connection_retry=RECONNECT,
            **client_arguments,
        )
        self._client.add_listener(self._on_state)
        self._client.start_async()

    async def granted_timeout_s(self) -> float:
        """Waits for the first connection."""
        await self._connected.wait()
        if self._log.session_timeout_s is None:
            raise DriverError("This version of kazoo does not tell the session timeout: install kazoo 2.11.")
        return self._log.session_timeout_s

    async def watch_for_end(self) -> NoReturn:
        raise await asyncio.shield(self._ending)

    def close(self) -> asyncio.Future[None]:
        """Ends the session on a thread of its own, since kazoo waits for the server."""
        closed: asyncio.Future[None] = self._loop.create_future()

        def stop() -> None:
            self._client.stop()
            self._client.close()
            _post(self._loop, _set_result, closed, None)

        self._on_trouble = lambda *_: None
        threading.Thread(target=stop, name="zookeeper-close", daemon=True).start()
        return closed

    async def stat(self, path: str, watch: Wakeup | None = None) -> Stat | None:
        stat: Stat | None = await self._call(path, lambda: self._client.exists_async(path, watch))
        return stat

    async def get(self, path: str, watch: Wakeup | None = None) -> Znode | None:
        found = await self._call(path, lambda: self._client.get_async(path, watch))
        return Znode(found[0] or b"", found[1]) if found else None

    async def children(self, path: str) -> list[str]:
        return await self._call(path, lambda: self._client.get_children_async(path)) or []

    async def acl(self, path: str) -> Acl | None:
        found = await self._call(path, lambda: self._client.get_acls_async(path))
        return list(found[0]) if found else None

    async def restrict(self, path: str, acl: Acl) -> bool:
        """Gives a znode this ACL, and says whether it exists."""
        found = await self.acl(path)
        if found is not None and found != acl:
            await self._call(path, lambda: self._client.set_acls_async(path, acl))
        return found is not None

    async def commit(self, *steps: Step, repeat: bool = True) -> Outcome:
        """All steps or none. Without `repeat`, it may raise `Interrupted`."""
        call = self._call if repeat else self._attempt
        results = await call(steps[0].path, lambda: self._transaction(steps))
        # A transaction returns its errors. The steps before the one that failed are marked as rolled back.
        for step, result in zip(steps, results, strict=True):
            if isinstance(result, Exception) and not isinstance(result, exceptions.RolledBackError):
                conflicts = exceptions.NoNodeError | exceptions.NodeExistsError | exceptions.BadVersionError
                if not isinstance(result, conflicts | exceptions.NotEmptyError):
                    raise self._explain(result, step.path)
                return Outcome([], step)
        return Outcome(results, None)

    def _transaction(self, steps: Sequence[Step]) -> Any:
        transaction = self._client.transaction()
        for step in steps:
            match step:
                case Create():
                    transaction.create(step.path, step.data, step.acl, step.ephemeral, step.sequence)
                case Put():
                    transaction.set_data(step.path, step.data, step.version)
                case Check():
                    transaction.check(step.path, step.version)
                case Delete():
                    transaction.delete(step.path)
        return transaction.commit_async()

    async def _call(self, path: str, request: Callable[[], Any]) -> Any:
        while True:
            with contextlib.suppress(Interrupted):
                await self._ready()
                return await self._attempt(path, request)
            # Pause, since kazoo's thread may know of a lost connection that this loop has not heard of yet.
            await asyncio.sleep(0.001)

    async def _ready(self) -> None:
        await self._connected.wait()
        if self._verified == self.interruptions or self._verifying is asyncio.current_task():
            return
        async with self._verification:
            interruptions = self.interruptions
            if self.verify and self._verified != interruptions:
                self._verifying = asyncio.current_task()
                try:
                    await self.verify()
                finally:
                    self._verifying = None
            self._verified = interruptions

    async def _attempt(self, path: str, request: Callable[[], Any]) -> Any:
        async with self._calls:
            interruptions = self.interruptions
            if self._verified != interruptions and self._verifying is not asyncio.current_task():
                raise Interrupted
            answered: asyncio.Future[Any] = self._loop.create_future()
            request().rawlink(lambda result: _post(self._loop, _set_result, answered, result))
            result = await answered
        if self._ending.done():
            raise self._ending.result()
        error = result.exception
        if isinstance(error, exceptions.ThrottledOpError):
            await asyncio.sleep(THROTTLED_S)
            raise Interrupted
        if isinstance(error, exceptions.ConnectionLoss) or interruptions != self.interruptions:
            raise Interrupted
        if error and not isinstance(error, exceptions.NoNodeError):
            raise self._explain(error, path)
        return result.value

    def _explain(self, error: Exception, path: str) -> Exception:
        servers = self.target.servers
        if isinstance(error, exceptions.NoAuthError):
            return DriverError(
                f"ZooKeeper at {servers} denies this node access to {path}: {self.target.path} belongs to a "
                "cluster with another key, or lies under a closed znode. Check the key file and the path; "
                "a cluster needs a new path after its key was replaced outright, or digestAlg was changed."
            )
        if isinstance(error, exceptions.QuotaExceededError):
            return DriverError(
                f"ZooKeeper at {servers} refuses to write under {self.target.path}, which has reached a hard "
                "quota. Raise or remove the quota (see listquota and delquota in ZooKeeper's shell), and "
                "start this node again."
            )
        if isinstance(error, exceptions.NoChildrenForEphemeralsError):
            return DriverError(
                f"Cannot make {path} in ZooKeeper, as its parent is ephemeral: choose another path."
            )
        if isinstance(error, LOGIN_ERRORS):
            return LoginRefused(
                f"ZooKeeper at {servers} refuses this node's login: check [zookeeper.sasl]. "
                "For DIGEST-MD5, a newer server also needs fips-mode=false."
            )
        if isinstance(error, exceptions.SessionExpiredError):
            return IncarnationEnded("This node's ZooKeeper session has expired.")
        return IncarnationEnded(f"ZooKeeper at {servers} gave the error {type(error).__name__}.")

    # What follows runs on kazoo's thread, and must not block.

    def _end(self, error: Exception) -> None:
        _post(self._loop, _set_result, self._ending, self._explain(error, self.target.path))

    def _on_state(self, state: str) -> None:
        if state == KazooState.CONNECTED:
            self._handler.handshake_done()
            _post(self._loop, self._connected.set)
            _post(self._loop, lambda: self._on_trouble("", False))
            return
        self.interruptions += 1
        _post(self._loop, self._connected.clear)
        if self._client.client_state == KeeperState.AUTH_FAILED:
            self._end(exceptions.AuthFailedError())
        elif self._client.client_state == KeeperState.EXPIRED_SESSION:
            self._end(exceptions.SessionExpiredError())

    def _on_failure(self, error: Exception, host: str) -> None:
        if isinstance(error, socket.gaierror):
            # Even "no such name" may pass: a container's name is often published only once it runs.
            reason, wrong = f"the name {host} does not resolve ({error.strerror})", False
        else:
            reason, wrong = _diagnose(self._handler.connect_error, str(error))
        trouble = f"Cannot reach ZooKeeper at {self.target.servers}: {reason}."
        # Of several servers, the others may be right: so each must have had its turn.
        self._rejections = self._rejections + 1 if wrong else 0
        hopeless = self._rejections >= 2 * self._server_count
        _post(self._loop, lambda: self._on_trouble(trouble, hopeless))


def _diagnose(connect_error: OSError | None, complaint: str) -> tuple[str, bool]:
    """Why there is no connection, and whether a setting is to blame."""
    if isinstance(connect_error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({connect_error.verify_message.rstrip('.')})", True
    if re.search(r"alert (\w+ )?(certificate|unknown ca)", complaint):
        return "it does not accept this node's certificate: check [zookeeper.tls]", True
    if connect_error:
        return connect_error.strerror or "no answer", False
    return (
        "it hangs up or is silent, as when it is down, lacks a quorum, has too many clients or wants TLS",
        False,
    )

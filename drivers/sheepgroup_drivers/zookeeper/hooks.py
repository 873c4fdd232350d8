"""The two things that kazoo lets its user supply: a handler for its concurrency, and a logger.

kazoo does not promise how it calls either, and it tells the granted timeout and the cause of a failed
connection in no other way. So pyproject.toml bounds its version, and test_kazoo_hooks.py tests each use.
"""

import logging
import select
import socket
import ssl
from collections.abc import Callable, Sequence
from typing import Any

from kazoo.handlers.threading import SequentialThreadingHandler


class OneThreadHandler(SequentialThreadingHandler):  # type: ignore[misc]
    """Runs callbacks on the connection's thread, with no worker threads: ours only post to the event loop."""

    def __init__(self, longest_handshake_s: float, on_crash: Callable[[Exception], None]) -> None:
        super().__init__()
        self.connect_error: OSError | None = None
        """Why the last attempt to connect failed; None if it reached a listener."""
        self._longest_handshake_s = longest_handshake_s
        self._on_crash = on_crash
        self.handshake_done()

    def handshake_done(self) -> None:
        """Called when a server has accepted the session. Resets the timeout for the next handshake.

        kazoo would spend the whole session timeout on one dead server, or on a starting one that accepts a
        connection and never answers. So the first attempts get a short timeout, which doubles when it
        expires.
        """
        self._in_handshake = False
        self._handshake_s = min(self._longest_handshake_s / 4, 1.0)

    def _wait_longer(self) -> None:
        self._handshake_s = min(2 * self._handshake_s, self._longest_handshake_s)

    def start(self) -> None:
        """Starts no threads: while a handler is not running, kazoo runs result callbacks directly."""

    def dispatch_callback(self, callback: Any) -> None:
        callback.func(*callback.args)

    def spawn(self, function: Callable[[], None]) -> Any:
        def guarded() -> None:
            try:
                function()
            except Exception as error:
                self._on_crash(error)

        return super().spawn(guarded)

    def create_connection(self, **arguments: Any) -> Any:
        self._in_handshake = True
        try:
            connection = super().create_connection(**{**arguments, "timeout": self._handshake_s})
        except OSError as error:
            self.connect_error = error
            if isinstance(error, TimeoutError):
                self._wait_longer()
            raise
        self.connect_error = None
        return connection

    def select(
        self, readers: Sequence[socket.socket], writers: Sequence[socket.socket], _: object, timeout_s: float
    ) -> tuple[list[socket.socket], list[socket.socket], list[socket.socket]]:
        # poll() does not see bytes that TLS has already decrypted, so they would wait for the next reply.
        if decrypted := [s for s in readers if isinstance(s, ssl.SSLSocket) and s.pending()]:
            return [*decrypted], [], []
        # One system call, where kazoo's own makes five, several times for each request.
        poll = select.poll()
        for reader in readers:
            poll.register(reader, select.POLLIN)
        for writer in writers:
            poll.register(writer, select.POLLOUT)
        ready = dict(poll.poll(1000 * (self._handshake_s if self._in_handshake else timeout_s)))
        if self._in_handshake and not ready:
            self._wait_longer()
        return [s for s in readers if s.fileno() in ready], [s for s in writers if s.fileno() in ready], []


class ConnectionLog(logging.Logger):
    """Extracts what kazoo reports only in its log. Nothing is passed on, since that log holds passwords."""

    def __init__(self, on_failure: Callable[[Exception, str], None]) -> None:
        """`on_failure` takes the error of a failed connection, and the host if its name did not resolve."""
        super().__init__("kazoo", logging.CRITICAL + 1)
        self.session_timeout_s: float | None = None
        """As the server granted it."""
        self._on_failure = on_failure

    def log(self, level: int, msg: object, *args: Any, **_: Any) -> None:
        if isinstance(msg, str) and "negotiated session timeout" in msg:
            self.session_timeout_s = args[2] / 1000

    def warning(self, msg: object, *args: Any, **_: Any) -> None:
        if args and isinstance(args[-1], Exception):
            self._on_failure(args[-1], args[0] if isinstance(args[-1], socket.gaierror) else "")

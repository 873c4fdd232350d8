"""The two things that kazoo lets its user supply: a handler for its concurrency, and a logger."""

import logging
import select
import socket
from collections.abc import Callable, Sequence
from typing import Any

from kazoo.handlers.threading import SequentialThreadingHandler


class OneThreadHandler(SequentialThreadingHandler):  # type: ignore[misc]
    """Runs callbacks on the connection's thread, with no worker threads: ours only post to the event loop."""

    def __init__(self, connect_timeout_s: float, on_crash: Callable[[Exception], None]) -> None:
        super().__init__()
        self.connect_error: OSError | None = None
        """Why the last attempt to connect failed; None if it reached a listener."""
        self._connect_timeout_s = connect_timeout_s
        self._on_crash = on_crash

    def start(self) -> None:
        """While a handler is not running, kazoo completes results in place."""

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
        # kazoo would spend the whole session timeout on one dead server.
        try:
            connection = super().create_connection(**{**arguments, "timeout": self._connect_timeout_s})
        except OSError as error:
            self.connect_error = error
            raise
        self.connect_error = None
        return connection

    def select(
        self, readers: Sequence[socket.socket], writers: Sequence[socket.socket], _: object, timeout_s: float
    ) -> tuple[list[socket.socket], list[socket.socket], list[socket.socket]]:
        # One system call, where kazoo's own makes five, several times for each request.
        poll = select.poll()
        for reader in readers:
            poll.register(reader, select.POLLIN)
        for writer in writers:
            poll.register(writer, select.POLLOUT)
        ready = dict(poll.poll(timeout_s * 1000))
        return [s for s in readers if s.fileno() in ready], [s for s in writers if s.fileno() in ready], []


class ConnectionLog(logging.Logger):
    """Takes from kazoo's log what it tells nowhere else, and passes nothing on: it holds the passwords."""

    def __init__(self, on_failure: Callable[[object], None]) -> None:
        super().__init__("kazoo", logging.CRITICAL + 1)
        self.session_timeout_s: float | None = None
        """As the server granted it."""
        self._on_failure = on_failure

    def log(self, level: int, msg: object, *args: Any, **_: Any) -> None:
        if isinstance(msg, str) and "negotiated session timeout" in msg:
            self.session_timeout_s = args[2] / 1000

    def warning(self, msg: object, *args: Any, **_: Any) -> None:
        if args and isinstance(args[-1], Exception):
            self._on_failure(args[-1])

"""Runs a command under a lock, so that it ends before the lock can pass on."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress

from sheepgroup.cli import guardian
from sheepgroup.cli.options import USERS_ENVIRONMENT
from sheepgroup.cli.output import say_to_stderr
from sheepgroup.client import AsyncClient, AsyncLock, LockLost
from sheepgroup.clock import boot_time

_FORWARDED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_STEPS_PER_LEASE = 12
"""Heartbeats to the guardian per lease. The deadline in each is one step before the lease ends."""


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


class LockedCommand:
    def __init__(self, command: Sequence[str]) -> None:
        self._program = os.path.basename(command[0])
        self._lock: AsyncLock | None = None
        self._step_s = 0.0
        self._interrupted_by = 0
        guardian.adopt_orphans()
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        # On a terminal the command joins our process group, and so shares the terminal with the rest of the
        # job. The guardian stays out of it, where Ctrl-Z or a kill of the whole job does not reach it.
        self._group = os.getpgrp() if _has_terminal() else 0
        self._switch = guardian.KillSwitch()
        with theirs:
            for descriptor in (theirs.fileno(), *self._switch.ends):
                os.set_inheritable(descriptor, True)
            arguments = [str(theirs.fileno()), str(self._group), " ".join(map(str, self._switch.ends))]
            self._guardian = subprocess.Popen(
                [sys.executable, "-IS", guardian.__file__, *arguments, *command],
                env=USERS_ENVIRONMENT,
                close_fds=False,
                process_group=0,
            )
        self._control.setblocking(False)

    async def run(self, address: str | None, name: str, *, shared: bool, wait: float | None) -> int:
        """Returns the exit status."""
        self._listen_for_signals()
        try:
            async with AsyncClient(address, discover=True) as client:
                self._lock = await client.acquire(name, shared=shared, wait=wait, process=self._program)
                # A group that another process leads, such as a calling script, is not ours to kill.
                if self._group == os.getpid():
                    self._switch.arm(-self._group)
                try:
                    return await self._supervise(self._lock)
                finally:
                    self._control.close()
                    guardian.kill_descendants()  # Should the guardian itself have been killed.
                    self._switch.close()
                    await self._lock.release()
        except asyncio.CancelledError:
            return 128 + self._interrupted_by
        finally:
            self._control.close()
            self._guardian.wait()

    async def _supervise(self, lock: AsyncLock) -> int:
        ended = asyncio.create_task(asyncio.to_thread(self._guardian.wait))
        lost = asyncio.create_task(lock.lost.wait())
        while not ended.done() and not lost.done():
            self._step_s = max(self._step_s, (lock.lease_end - boot_time()) / _STEPS_PER_LEASE)
            self._send_heartbeat(0)
            await asyncio.wait([ended, lost], timeout=self._step_s, return_when=asyncio.FIRST_COMPLETED)
        lost.cancel()
        self._send_heartbeat(guardian.STOP_ALL)
        status = await ended
        lock.check()
        error = self._guardian_error()
        if error == guardian.EXPIRED:
            raise LockLost(f"The command was killed, since the lock {lock.name!r} was not renewed in time.")
        if error:
            say_to_stderr(error.decode())
        return status if status >= 0 else 128 - status

    def _guardian_error(self) -> bytes:
        # If the guardian exited with heartbeats unread, the first recv fails with ECONNRESET.
        for _ in range(2):
            with suppress(OSError):
                return self._control.recv(4096)
        return b""

    def _send_heartbeat(self, number: int) -> None:
        assert self._lock
        with suppress(OSError):
            deadline = self._lock.lease_end - self._step_s
            self._control.send(guardian.HEARTBEAT.pack(self._lock.token, deadline, number))

    def _listen_for_signals(self) -> None:
        """Forwards signals, except the terminal's, which the command got too. `sigwaitinfo` tells which."""
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        numbers = [number for number in _FORWARDED if signal.getsignal(number) != signal.SIG_IGN]
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)

        def take(number: int, from_terminal: bool) -> None:
            if not self._lock and task:
                self._interrupted_by = number
                task.cancel()
            elif not from_terminal:
                self._send_heartbeat(number)

        def listen() -> None:
            with suppress(RuntimeError):  # The loop is closed.
                while True:
                    found = signal.sigwaitinfo(numbers)
                    loop.call_soon_threadsafe(take, found.si_signo, found.si_code > 0)

        threading.Thread(target=listen, daemon=True).start()

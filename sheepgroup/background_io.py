"""Blocking file I/O beside an event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor


class BackgroundIO:
    """Runs one call at a time in a thread, so that the event loop can fetch the next block meanwhile."""

    def __init__(self, threads: Executor | None = None) -> None:
        self._threads = threads
        self._running: asyncio.Future[None] | None = None

    async def start[*Arguments](self, work: Callable[[*Arguments], None], *arguments: *Arguments) -> None:
        await self.finish()
        self._running = asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)

    async def finish(self) -> None:
        if self._running:
            await asyncio.shield(self._running)

    async def aclose(self) -> None:
        """Waits for the thread even when cancelled, or the caller would close a file that is in use."""
        if not self._running:
            return
        if self._running.done() and not self._running.cancelled():
            self._running.exception()  # Or asyncio would log it as never retrieved.
            return
        ended, cancellation = asyncio.gather(self._running, return_exceptions=True), None
        while not ended.done():
            try:
                await asyncio.shield(ended)
            except asyncio.CancelledError as error:
                cancellation = error
        if cancellation:
            raise cancellation

"""How long the disk's recent syncs took."""

import threading
import time
from collections.abc import Callable

_WINDOW_S = 10


class SyncTimes:
    """Any thread may call it."""

    def __init__(self) -> None:
        self._longest_by_second: dict[int, float] = {}
        self._began_by_thread: dict[int, float] = {}
        self._lock = threading.Lock()

    def time(self, sync: Callable[[], object]) -> None:
        thread, began = threading.get_ident(), time.monotonic()
        self._began_by_thread[thread] = began
        try:
            sync()
        finally:
            now, longest = time.monotonic(), self._longest_by_second
            with self._lock:
                del self._began_by_thread[thread]
                longest[int(now)] = max(now - began, longest.get(int(now), 0))
                if len(longest) > _WINDOW_S + 1:
                    del longest[min(longest)]

    def slowest_s(self) -> float:
        """Of the last ten seconds, counting any that has not ended."""
        now = time.monotonic()
        with self._lock:
            ended = [took for second, took in self._longest_by_second.items() if second >= now - _WINDOW_S]
            running = [now - began for began in self._began_by_thread.copy().values()]
        return round(max((0, *ended, *running)), 3)

"""Runs log writes one at a time, and delays whatever follows a write until it is synced.

Otherwise a node could acknowledge or serve a record that a power cut would then make it forget.
"""

from collections import deque
from collections.abc import Callable

from sheepgroup.group.effects import Effect, WriteLog
from sheepgroup.group.log import LogWrite

Step = Callable[[], LogWrite | None]
"""Runs once all earlier writes are synced. If it returns a write, the next step waits for that."""


class SyncBarrier:
    def __init__(self, effects: list[Effect]) -> None:
        self._effects = effects
        self._steps: deque[Step] = deque()
        self.writing_since: float | None = None

    @property
    def idle(self) -> bool:
        return self.writing_since is None

    def then(self, now: float, *steps: Step) -> None:
        self._steps.extend(steps)
        self._advance(now)

    def stored(self, now: float) -> None:
        self.writing_since = None
        self._advance(now)

    def _advance(self, now: float) -> None:
        while self.idle and self._steps:
            if write := self._steps.popleft()():
                self.writing_since = now
                self._effects.append(WriteLog(write))

"""`local:PATH`: the driver contract over the shared files in the folder PATH."""

import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from sheepgroup.driver import (
    MAX_PAYLOAD_BYTES,
    BadDriverSpec,
    Driver,
    DriverError,
    DriverSettings,
    Event,
    Incarnation,
)
from sheepgroup_drivers.local.folder import Folder
from sheepgroup_drivers.local.member import Member
from sheepgroup_drivers.local.ring import MAX_KEYS
from sheepgroup_drivers.timeouts import AdaptiveTimeout


class LocalDriver(Driver):
    default_timeout_s = 0.75

    def __init__(
        self,
        settings: DriverSettings,
        deliver: Callable[[Sequence[Event]], None],
        fail: Callable[[DriverError], None],
    ) -> None:
        super().__init__(settings, deliver, fail)
        if not settings.target or "\0" in settings.target:
            raise BadDriverSpec("The local driver needs a folder, as in local:/dev/shm/sheepgroup.")
        if not 0 < len(settings.keys) <= MAX_KEYS:
            raise BadDriverSpec(f"The local driver takes 1 to {MAX_KEYS} keys, not {len(settings.keys)}.")
        self._folder = Folder(Path(settings.target).absolute())
        self._timeout = AdaptiveTimeout(settings.timeout_s, settings.adaptive)
        self._member: Member | None = None

    async def open(self) -> None:
        try:
            self._folder.prepare()
        except OSError as error:
            raise self._unusable(error) from error

    async def close(self) -> None:
        if self._member:
            self._member.end()

    def join(self, incarnation: Incarnation) -> None:
        self._member = Member(
            self._folder, self.settings, self._timeout, incarnation, self.deliver, self._failed
        )

    async def leave(self) -> None:
        if self._member:
            await self._member.leave()

    def send(self, payload: bytes) -> None:
        if len(payload) > MAX_PAYLOAD_BYTES:
            raise ValueError(f"A payload may have {MAX_PAYLOAD_BYTES} bytes at most, not {len(payload)}.")
        if self._member and self._member.active:
            self._member.send(payload)

    async def drain(self) -> None:
        if self._member:
            await self._member.drain()

    def expel(self, member: Incarnation) -> None:
        if self._member and self._member.active:
            self._member.expel(member)

    def lease_until(self) -> float:
        return self._member.lease_until() if self._member else 0.0

    @property
    def lease_s(self) -> float:
        return self.settings.patience_s

    @property
    def timeout_s(self) -> float:
        if self._member and self._member.active:
            return self._member.timeout_s
        return self._timeout.seconds(time.monotonic(), members=1)

    def confirmed_at(self) -> float:
        return self._member.confirmed_at() if self._member else -math.inf

    def remember(self, hint: bytes) -> None:
        if self._member and self._member.active:
            self._member.remember(hint)

    def recall(self) -> bytes:
        return self._member.hint if self._member else b""

    def _failed(self, error: Exception) -> None:
        self.fail(self._unusable(error) if isinstance(error, OSError) else DriverError(str(error)))

    def _unusable(self, error: OSError) -> DriverError:
        return DriverError(f"The local driver cannot use {self._folder.path}: {error.strerror}.")

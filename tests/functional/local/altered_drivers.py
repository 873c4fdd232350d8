"""Variants of the local driver, for member processes to load."""

import asyncio
import math
import os
import pkgutil
import signal
import time
from dataclasses import replace

import msgspec
from msgspec import structs

from sheepgroup.driver import Departure, Evicted, Message, View
from sheepgroup_drivers.local import order, records
from sheepgroup_drivers.local.driver import LocalDriver

ARMING_SIZE = 777


class Trap(msgspec.Struct):
    function: str
    after: bool
    signal: str


class Trapped(LocalDriver):
    """Turns segments often. Once it sends `ARMING_SIZE` bytes, it signals itself in the chosen function."""

    options_type = Trap

    def __init__(self, *arguments):
        super().__init__(*arguments)
        order.SEGMENT_RECORDS = 8
        order._SEGMENT_BYTES = order.HEADER_BYTES + 8 * records.RECORD_BYTES

    def send(self, payload):
        super().send(payload)
        if len(payload) == ARMING_SIZE:
            self._arm(self.settings.options)

    def _arm(self, trap):
        path, _, name = trap.function.rpartition(".")
        owner = pkgutil.resolve_name(f"sheepgroup_drivers.local.{path}")
        original = getattr(owner, name)

        def trapped(*arguments):
            setattr(owner, name, original)
            result = original(*arguments) if trap.after else None
            signal.raise_signal(signal.Signals[trap.signal])
            return result if trap.after else original(*arguments)

        setattr(owner, name, trapped)


class Filtered(LocalDriver):
    def __init__(self, settings, deliver, fail):
        super().__init__(settings, lambda events: deliver(self.filter(list(events))), fail)


class Reorders(Filtered):
    def filter(self, events):
        burst = len(events) >= 50 and all(isinstance(event, Message) for event in events)
        if burst and self.settings.name == "n1":
            events[1], events[2] = events[2], events[1]
        return events


class LosesLargeMessages(Filtered):
    def filter(self, events):
        return [event for event in events if not (isinstance(event, Message) and len(event.payload) == 9000)]


class HidesGoodbyes(Filtered):
    def filter(self, events):
        return [
            structs.replace(event, left=dict.fromkeys(event.left, Departure.GONE))
            if isinstance(event, View)
            else event
            for event in events
        ]


class SpeaksAfterEviction(Filtered):
    def filter(self, events):
        return (
            [*events, Message(os.urandom(16), b"")] if events and isinstance(events[-1], Evicted) else events
        )


class EndlessLease(LocalDriver):
    def lease_until(self):
        return super().lease_until() and time.monotonic() + 3600


class ConfirmsItself(LocalDriver):
    """Takes the time of its eviction for a confirmation, and tells of the eviction a little later."""

    def __init__(self, settings, deliver, fail):
        def deliver_evictions_late(events):
            if isinstance(events[-1], Evicted):
                self._evicted_at = time.monotonic()
                asyncio.get_running_loop().call_later(0.3, deliver, events)
            else:
                deliver(events)

        super().__init__(settings, deliver_evictions_late, fail)
        self._evicted_at = -math.inf

    def join(self, incarnation):
        self._evicted_at = -math.inf
        super().join(incarnation)

    def confirmed_at(self):
        return max(super().confirmed_at(), self._evicted_at)


class UnboundedQueue(LocalDriver):
    async def drain(self):
        pass


class IgnoresKeys(LocalDriver):
    def __init__(self, settings, deliver, fail):
        super().__init__(replace(settings, keys=(b"",)), deliver, fail)


class DeliversInsideSend(LocalDriver):
    def send(self, payload):
        super().send(payload)
        self.deliver([])

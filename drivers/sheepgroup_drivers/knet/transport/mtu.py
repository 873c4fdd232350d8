"""Path MTU discovery for one direction of one link, by probing and without ICMP (compare RFC 8899).

A round sends probes of several sizes, and then a small ping. The pong names the largest probe that arrived.
So a size is judged too large only when a small packet passed just after it, and never by a timeout.

A train is many packets handed to the kernel as one buffer (UDP segmentation offload). A packet filter may see
it as one huge packet and drop it, so trains too are used only up to a length that has passed.
"""

from math import inf

from sheepgroup_drivers.knet.transport.wire import MAX_MTU

COMMON_SIZES = (1280, 1500, 9000)
PROBES_IN_A_SEARCH = 6
TRIES = 3
"""Rounds that must agree before a size is given up or taken as the largest, since probes get lost too."""
MAX_TRAIN_BYTES = 65_000
MAX_TRAIN_PACKETS = 64


class MtuSearch:
    def __init__(self, floor: int, fixed: int, start_at: float) -> None:
        self.floor = floor
        self.size = floor
        """The largest size that has passed."""
        self.black_hole_suspected = False
        self.round = 0
        self.start_at = start_at
        self.ping_after = inf
        """Only a ping from this time on can end the round; an earlier one might overtake the probes."""
        self._ceiling = self._limit = max(floor, fixed or MAX_MTU)
        """`_ceiling` is the configured maximum; `_limit` is the largest size not yet ruled out by probes."""
        self._tried: list[int] = []
        self._tries = 0
        self._trusted_until = -inf
        self._train_bytes = 0
        self._train_tried_bytes = 0
        self._train_wanted_bytes = 0
        self._train_failed = False

    @property
    def usable(self) -> int:
        return self.floor if self.black_hole_suspected else self.size

    @property
    def settled(self) -> bool:
        return self._limit == self.size and not self.black_hole_suspected and self._tries >= TRIES

    def fix(self, fixed: int) -> None:
        self._ceiling = self._limit = max(self.floor, fixed or MAX_MTU)
        self.size = min(self.size, self._ceiling)
        self._start_over()

    def suspect_black_hole(self, now: float) -> None:
        """Large packets were lost. Use the smallest size until probes show whether the MTU has shrunk."""
        if not self.black_hole_suspected and now >= self._trusted_until:
            self._train_bytes = 0
            if self.size > self.floor:
                self.black_hole_suspected = True
                self._start_over()

    def train_for(self, packets: int) -> int:
        """How many of these full packets may go as one train."""
        wanted = min(packets, MAX_TRAIN_PACKETS, MAX_TRAIN_BYTES // self.usable)
        allowed = max(1, self._train_bytes // self.usable)
        if wanted > allowed and not self.black_hole_suspected:
            self._train_wanted_bytes = max(self._train_wanted_bytes, 2 * wanted * self.size)
            if self.ping_after == inf and not self._train_failed:
                self.start_at = -inf
        return max(1, min(wanted, allowed))

    def begin(self, ping_after: float) -> tuple[list[int], int]:
        """Starts a round. Gives the sizes to probe, and the packets of a train of the present size."""
        self.round += 1
        self.start_at, self.ping_after = inf, ping_after
        self._tried = self._sizes_to_try()
        train = min(min(self._train_wanted_bytes, MAX_TRAIN_BYTES) // self.size, MAX_TRAIN_PACKETS)
        if train < 2 or self.black_hole_suspected:
            train = 0
        self._train_tried_bytes, self._train_wanted_bytes = train * self.size, 0
        return self._tried, train

    def conclude(self, now: float, largest: int, train_arrived: bool, trust_s: float, rest_s: float) -> None:
        """Ends the round with what the pong reported. `largest` is 0 if no probe arrived."""
        self.ping_after = inf
        if self._train_tried_bytes:
            self._train_failed = not train_arrived
            if train_arrived:
                self._train_bytes = self._train_tried_bytes
        largest = min(largest, self._ceiling)
        if self.black_hole_suspected:
            self._conclude_black_hole_check(largest, now + trust_s)
        elif self._limit > self.size:
            self._conclude_search(largest)
        else:
            self._conclude_confirmation(largest)
        self.start_at = now + rest_s if self.settled else now

    def _start_over(self) -> None:
        self.start_at, self.ping_after, self._tries = -inf, inf, 0

    def _sizes_to_try(self) -> list[int]:
        size, limit = self.size, self._limit
        if self.black_hole_suspected:
            return [size] * TRIES
        if limit == size:
            # Try one byte more, to notice a larger MTU. Once settled, try the current size too, to notice a
            # smaller one; before that it has only just passed.
            again = [size] if self.settled and size > self.floor else []
            return [*again, size + 1] if size < self._ceiling else again
        if size == self.floor and limit == self._ceiling:
            return [*(common for common in COMMON_SIZES if size < common < limit), limit]
        spread = (
            size + 1 + (limit - size - 1) * step // PROBES_IN_A_SEARCH for step in range(PROBES_IN_A_SEARCH)
        )
        return sorted({*spread, limit, *(common for common in COMMON_SIZES if size < common < limit)})

    def _conclude_black_hole_check(self, largest: int, trusted_until: float) -> None:
        self._tries += 1
        if largest >= self.size:
            self.black_hole_suspected, self._tries, self._trusted_until = False, TRIES, trusted_until
        elif self._tries >= TRIES:
            self.black_hole_suspected, self._tries = False, 0
            self.size, self._limit = self.floor, self.size - 1

    def _conclude_search(self, largest: int) -> None:
        self.size = max(self.size, largest)
        self._limit = min((size - 1 for size in self._tried if size > self.size), default=self.size)
        self._tries = TRIES if self.size == self._ceiling else 0

    def _conclude_confirmation(self, largest: int) -> None:
        if largest > self.size:
            self.size, self._limit, self._tries = largest, self._ceiling, 0
        elif largest < self.size and self.size in self._tried:
            self.black_hole_suspected, self._tries = True, 0
        else:
            self._tries += 1

"""Counts a storage node's requests, for `StorageReport.metrics`."""

from bisect import bisect_left

from sheepgroup.rpc.group_pb2 import StorageMetrics

LATENCY_BOUNDS_S = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0)
"""The upper bounds of the latency buckets, as group.proto states them. One more bucket has the rest."""


class _Counts:
    def __init__(self) -> None:
        self.latencies = [0] * (len(LATENCY_BOUNDS_S) + 1)
        self.sum_s = 0.0
        self.errors: dict[str, int] = {}


class RequestMetrics:
    """One thread observes. Any may read, since it reads copies, each of which is made in one step."""

    def __init__(self) -> None:
        self._counts: dict[str, _Counts] = {}

    def observe(self, operation: str, seconds: float, error: str = "") -> None:
        """Counts one answered request. `error` is the cause if it failed, such as "full"."""
        counts = self._counts.get(operation) or self._counts.setdefault(operation, _Counts())
        counts.latencies[bisect_left(LATENCY_BOUNDS_S, seconds)] += 1
        counts.sum_s += seconds
        if error:
            counts.errors[error] = counts.errors.get(error, 0) + 1

    def operations(self) -> list[StorageMetrics.Operation]:
        return [
            StorageMetrics.Operation(
                name=name,
                latency_counts=counts.latencies.copy(),
                latency_sum_s=counts.sum_s,
                errors=counts.errors.copy(),
            )
            for name, counts in self._counts.copy().items()
        ]

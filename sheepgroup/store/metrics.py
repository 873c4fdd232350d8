"""Which of the clients' requests count as failed in the metrics, and for what cause."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from sheepgroup import errors
from sheepgroup.client.metrics import RequestMetrics
from sheepgroup.store.messages import Failure, Refusal

_ANSWERS = frozenset({Failure.NOT_FOUND, Failure.CONFLICT, Failure.MOVED})
_CAUSES = frozendict(
    {
        errors.LimitReached: "full",
        errors.Damaged: "damaged",
        errors.InvalidInput: "invalid",
        errors.Unavailable: "retry",
    }
)


def cause_of_refusal(result: object) -> str:
    """Empty unless the request failed. That a key is not found, say, is an answer like any other."""
    return result.failure.name.lower() if type(result) is Refusal and result.failure not in _ANSWERS else ""


@contextmanager
def measured(metrics: RequestMetrics, operation: str) -> Iterator[None]:
    """Counts a call, unless its client cancels it."""
    began = time.monotonic()
    try:
        yield
    except errors.SheepgroupError as error:
        cause = next((cause for kind, cause in _CAUSES.items() if isinstance(error, kind)), "unavailable")
        metrics.observe(operation, time.monotonic() - began, cause)
        raise
    metrics.observe(operation, time.monotonic() - began)

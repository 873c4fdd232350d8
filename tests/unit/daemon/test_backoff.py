"""When the failures of an attached storage node count as repeats."""

from sheepgroup.daemon.backoff import JoinBackoff


def test_a_short_silence_does_not_make_old_failures_recent():
    backoff = JoinBackoff()
    for now in range(10):
        backoff.entered(now)
        backoff.failed(now, "it is gone")
    assert backoff.delay_s == 30
    backoff.entered(40)
    backoff.entered(1000)  # Silence takes a node out of its group with no failure.
    backoff.failed(1001, "it is gone")
    assert backoff.delay_s == 0

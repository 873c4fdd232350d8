from sheepgroup_drivers.timeouts import AdaptiveTimeout


def test_a_large_group_has_a_longer_timeout():
    timeout = AdaptiveTimeout(0.75, adaptive=True)
    assert [timeout.seconds(0, members) for members in (16, 17, 32, 33, 256)] == [0.75, 1.5, 1.5, 3, 3]


def test_each_false_alarm_doubles_the_timeout_until_five_quiet_minutes_have_passed():
    timeout, seen = AdaptiveTimeout(0.75, adaptive=True), []
    for now in 100, 200, 300:
        timeout.dropped(now, confirmed_at=now - 1)
        seen.append(timeout.seconds(now, 3))
    assert [*seen, timeout.seconds(599, 3), timeout.seconds(600, 3)] == [1.5, 3, 3, 3, 0.75]
    timeout.dropped(700, confirmed_at=699)
    assert timeout.seconds(700, 3) == 1.5


def test_a_false_alarm_doubles_the_longer_timeout_of_a_large_group_too():
    timeout = AdaptiveTimeout(0.75, adaptive=True)
    timeout.dropped(100, confirmed_at=98)
    assert [timeout.seconds(now, 20) for now in (100, 400)] == [3, 1.5]


def test_a_long_outage_is_no_false_alarm():
    timeout = AdaptiveTimeout(0.75, adaptive=True)
    timeout.dropped(100, confirmed_at=96)
    assert timeout.seconds(100, 3) == 0.75


def test_a_timeout_that_was_given_never_changes():
    timeout = AdaptiveTimeout(0.75, adaptive=False)
    timeout.dropped(100, confirmed_at=99.5)
    assert timeout.seconds(100, 64) == 0.75

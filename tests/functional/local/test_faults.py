"""What the local driver promises beyond the contract, with real signals at the worst moments."""

import time
from contextlib import ExitStack, closing

import pytest

from sheepgroup.driver import Departure
from sheepgroup.testing.conformance.group import Group
from tests.functional.local.altered_drivers import ARMING_SIZE

LONG_S = 600.0
MOMENTS = {
    "batch written, not ordered": ("ring:Ring.write", True),
    "batch ordered, nobody woken": ("order:OrderLog.append", True),
    "about to read another's ring": ("ring:Ring.read", False),
    "about to make the next segment": ("order.start_segment", False),
    "about to remove old segments": ("folder:Folder.remove_segments_before", False),
}


@pytest.fixture
def make_group(tmp_path):
    def make(driver="sheepgroup_drivers.local.driver:LocalDriver", timeout_s=LONG_S, **options):
        return groups.enter_context(closing(Group(tmp_path, driver, f"{tmp_path}/g", options, timeout_s)))

    with ExitStack() as groups:
        yield make


def spring_trap(make_group, moment, signal, victims_timeout_s):
    function, after = MOMENTS[moment]
    driver = "tests.functional.local.altered_drivers:Trapped"
    group = make_group(driver, function=function, after=after, signal=signal)
    victim = group.start(0, timeout_s=victims_timeout_s)
    group.wait_view(victim)
    others = [group.start(slot) for slot in (1, 2)]
    group.gather(victim, *others)
    others[0].command("flood", 20_000, 0.005)
    victim.killed = signal == "SIGKILL"
    victim.command("send", [ARMING_SIZE])
    return group, victim, others


@pytest.mark.parametrize("moment", list(MOMENTS)[:2])
def test_a_death_in_the_middle_of_an_append_is_noticed_without_a_timeout(make_group, moment):
    group, victim, others = spring_trap(make_group, moment, "SIGKILL", LONG_S)
    assert group.wait_departure(victim.incarnation, *others) is Departure.GONE
    group.do(others[0], "stop_flood")
    group.quiesce(*others)
    group.check()


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_member_frozen_at_any_moment_holds_nobody_up_and_spoils_nothing(make_group, moment, tmp_path):
    group, victim, others = spring_trap(make_group, moment, "SIGSTOP", 1.0)
    frozen = victim.history
    assert group.wait_departure(frozen.incarnation, *others) is Departure.SILENT
    segments = set((tmp_path / "g/order").iterdir())
    received = others[1].history.received[others[0].incarnation]
    ring_overwritten = len(received) + 200
    group.wait(
        lambda: len(received) > ring_overwritten and not any(segment.exists() for segment in segments),
        "all that the frozen member knew to be gone",
    )
    victim.thaw()
    group.wait(lambda: frozen.eviction, "the eviction")
    assert "paused" in frozen.eviction
    group.do(others[0], "stop_flood")
    group.gather(victim, *others)
    assert all(len(member.histories) == 1 for member in others)
    group.check()


def test_a_member_that_was_paused_accuses_nobody_for_that_time(make_group):
    group = make_group(timeout_s=2.0)
    first, second = group.form(2)
    view = first.history.view
    second.freeze()
    time.sleep(0.3)  # The first sees the last heartbeat of the second.
    first.freeze()
    time.sleep(2.0)
    first.thaw()
    group.do(first, "ping")
    second.thaw()
    group.quiesce(first, second)
    assert first.history.view == second.history.view == view


def test_each_member_is_judged_by_its_own_timeout(make_group):
    group = make_group()
    judge, quick, tolerant = group.start(0), group.start(1, timeout_s=1.0), group.start(2)
    group.gather(judge, quick, tolerant)
    tolerant.freeze()
    quick.freeze()
    assert group.wait_departure(quick.incarnation, judge) is Departure.SILENT
    assert tolerant.incarnation in judge.history.view.members

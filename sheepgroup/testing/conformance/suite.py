"""The tests that every driver must pass. Each ends by checking all that was delivered against `rules`."""

import os
import time
from typing import ClassVar

import pytest

from sheepgroup.driver import INCARNATION_BYTES, MAX_HINT_BYTES, MAX_PAYLOAD_BYTES, Departure
from sheepgroup.testing.conformance.base import Conformance, flood, stop_flood, wait_lease, wait_traffic
from sheepgroup.testing.conformance.group import KEY, Group, Member
from sheepgroup.testing.conformance.rules import require
from sheepgroup.testing.conformance.trace import size_of

NEW_KEY = b"n" * 32
DEATHS = (Departure.GONE, Departure.SILENT)


class DriverConformance(Conformance):
    """Subclass this under a name that starts with `Test`, set `driver`, and give it a fixture `target`.

    The target is the driver spec after its colon, and is fresh for each test. `{peers}` in it stands for
    the HOST:PORT of all members, with commas between them.
    """

    queue_limit_bytes: ClassVar[int] = 256 << 20
    """A driver that takes this much while a member reads nothing counts as unbounded."""
    keeps_hints: ClassVar[bool] = False
    """Whether `recall` must find what `remember` was given. If not, it may also find nothing."""

    def test_a_lone_member_founds_a_group_and_has_a_lease(self, patient: Group) -> None:
        (alone,) = patient.form(1)
        first = alone.history.views[0].view
        require(first.joined == first.members and not first.left, f"A founding view is not {first}.")
        wait_lease(patient, alone)
        patient.check()

    def test_members_that_start_at_once_deliver_in_one_order(self, patient: Group) -> None:
        members = patient.form(5)
        for _ in range(10):
            for member in members:
                member.command("send", [100] * 50)
        _quiesce_undisturbed(patient, *members)
        patient.check()

    def test_messages_of_every_size_arrive_whole(self, patient: Group) -> None:
        members = patient.form(3)
        sizes = [0, 1, 0, 1400, 9000, 65_536, MAX_PAYLOAD_BYTES, 0, MAX_PAYLOAD_BYTES, MAX_PAYLOAD_BYTES - 1]
        for member in members[:2]:
            member.command("send", sizes)
        _quiesce_undisturbed(patient, *members)
        patient.check()

    def test_a_joiner_enters_a_busy_stream_at_its_view(self, patient: Group) -> None:
        old = patient.form(2)
        old[0].command("flood", 100, 0.002)
        old[1].command("flood", 40_000, 0.02)
        histories = [member.history for member in old]
        joiner = patient.start(2)
        patient.wait_view(*old, joiner)
        wait_traffic(patient, joiner, *old)
        stop_flood(patient, *old, joiner)
        require(not any(history.ended for history in histories), "A joiner cost a running member its place.")
        patient.check()

    def test_a_goodbye_follows_the_leavers_messages_down_to_the_last_member(self, patient: Group) -> None:
        members = sorted(patient.form(3), key=_rank)
        while len(members) > 1:
            leaver = members.pop(0)
            leaver.command("send", [20_000] * 100)
            took_s = patient.do(leaver, "leave")
            require(took_s <= patient.timeout_s, f"leave() took {took_s:.1f} s.")
            why = patient.wait_departure(leaver.incarnation, *members)
            require(why is Departure.GOODBYE, f"A member that left is said to be {why}.")
            leaver.command("send", [100])
            patient.gather(*members)
        patient.check()

    def test_a_member_that_left_joins_again(self, patient: Group) -> None:
        members = patient.form(3)
        for _ in range(3):
            patient.do(members[1], "leave")
            patient.do(members[1], "join")
        patient.gather(*members)
        patient.check()

    @pytest.mark.parametrize("rank", [0, 2], ids=["oldest", "youngest"])
    def test_a_member_killed_while_sending_is_dropped(self, group: Group, rank: int) -> None:
        members = sorted(group.form(3), key=_rank)
        flood(group, *members)
        victim = members.pop(rank)
        victim.kill()
        why = group.wait_departure(victim.incarnation, *members)
        require(why in DEATHS, f"A killed member is said to be {why}.")
        stop_flood(group, *members)
        group.check()

    def test_a_member_that_closes_without_leaving_is_dropped(self, group: Group) -> None:
        closer, *others = group.form(3)
        group.do(closer, "close")
        why = group.wait_departure(closer.incarnation, *others)
        require(why in DEATHS, f"A member that closed is said to be {why}.")
        group.check()

    @pytest.mark.parametrize("rank", [0, 2], ids=["oldest", "youngest"])
    def test_a_member_frozen_while_sending_is_dropped_and_finds_out(self, group: Group, rank: int) -> None:
        members = sorted(group.form(3), key=_rank)
        flood(group, *members)
        victim = members.pop(rank)
        histories = [member.history for member in members]
        victim.freeze()
        frozen = victim.history
        why = group.wait_departure(frozen.incarnation, *members)
        require(why is Departure.SILENT, f"A frozen member is said to be {why}.")
        wait_traffic(group, members[0], *members)
        victim.thaw()
        group.wait(lambda: frozen.eviction, "the frozen member to be evicted, with a reason")
        group.wait_view(*members, victim)
        stop_flood(group, *members, victim)
        require(
            not any(history.ended for history in histories), "The member that woke cost another its place."
        )
        group.check()

    def test_with_the_default_timeout_a_frozen_member_is_dropped_and_comes_back(self, group: Group) -> None:
        group.default_timeouts = True
        *others, victim = sorted(group.form(3), key=_rank)
        wait_lease(group, victim)
        victim.freeze()
        group.gather(*others)
        victim.thaw()
        group.gather(*others, victim)
        group.check()

    def test_an_idle_member_keeps_its_place_and_its_lease(self, group: Group) -> None:
        members = group.form(3)
        view = members[0].history.view
        later = time.monotonic() + 1.5 * group.timeout_s
        group.wait(
            lambda: all(any(lease.at > later for lease in member.history.leases) for member in members),
            "the leases to be renewed",
        )
        require(all(member.history.view == view for member in members), "An idle group changed its view.")
        group.check()

    @pytest.mark.parametrize("rank", [0, 2], ids=["oldest", "youngest"])
    def test_an_expelled_member_is_evicted(self, patient: Group, rank: int) -> None:
        members = sorted(patient.form(3), key=_rank)
        victim = members.pop(rank)
        expelled = victim.history
        for member in members:
            member.command("expel", expelled.incarnation.hex())
        why = patient.wait_departure(expelled.incarnation, *members)
        require(why is Departure.EXPELLED, f"An expelled member is said to be {why}.")
        patient.wait(lambda: expelled.eviction, "the expelled member to be evicted")
        patient.gather(*members, victim)
        for outsider in (expelled.incarnation, os.urandom(INCARNATION_BYTES)):
            members[0].command("expel", outsider.hex())
        _quiesce_undisturbed(patient, *members, victim)
        patient.check()

    def test_members_that_expel_each_other_do_not_split(self, group: Group) -> None:
        first, second = group.form(2)
        histories = [first.history, second.history]
        first.command("expel", histories[1].incarnation.hex())
        second.command("expel", histories[0].incarnation.hex())
        group.wait(lambda: any(history.eviction for history in histories), "an eviction")
        group.gather(first, second)
        group.check()

    def test_a_quick_restart_does_not_wait_for_the_timeout(self, patient: Group) -> None:
        members = patient.form(3)
        members[0].kill()
        began = time.monotonic()
        patient.wait_view(patient.start(0), *members[1:])
        took_s = time.monotonic() - began
        require(took_s < patient.timeout_s / 2, f"The restart took {took_s:.1f} s.")
        patient.check()

    def test_all_restart_after_a_power_cut_without_waiting_for_the_timeout(self, patient: Group) -> None:
        members = patient.form(3)
        flood(patient, *members)
        for act in (Member.freeze, Member.kill):
            for member in members:
                act(member)
        began = time.monotonic()
        patient.form(3)
        took_s = time.monotonic() - began
        require(took_s < patient.timeout_s / 2, f"The restart took {took_s:.1f} s.")
        patient.check()

    def test_a_group_that_is_not_running_outlives_its_majority(self, group: Group) -> None:
        *victims, survivor = sorted(group.form(3, running=False), key=_rank)
        for victim in victims:
            victim.freeze()
        group.gather(survivor, running=False)
        for victim in victims:
            victim.thaw()
        group.gather(*victims, survivor)
        group.check()

    def test_a_running_minority_goes_on_or_gives_up_when_told(self, group: Group) -> None:
        *victims, survivor = sorted(group.form(3), key=_rank)
        wait_lease(group, survivor)
        for act in (Member.freeze, Member.kill):
            for victim in victims:
                act(victim)
        history = survivor.history

        def goes_on() -> bool:
            return history.ended or all(history.departure_of(victim.incarnation) for victim in victims)

        def stalls() -> bool:
            return history.leases[-1].until + group.timeout_s < time.monotonic()

        group.wait(lambda: goes_on() or stalls(), "a view without the dead, or the end of the lease")
        if not goes_on():
            group.do(survivor, "give_up")
        group.gather(survivor)
        group.check()

    def test_a_group_that_was_frozen_as_a_whole_comes_back(self, group: Group) -> None:
        members = group.form(3)
        for member in members:
            member.freeze()
        time.sleep(1.5 * group.timeout_s)
        for member in members:
            member.thaw()
        group.gather(*members)
        group.check()

    def test_a_slow_member_slows_senders_and_loses_nothing(self, patient: Group) -> None:
        sender, other, slow = sorted(patient.form(3), key=_rank)
        view = sender.history.view
        slow.freeze()
        sender.command("flood", 32_768, 0)
        progress, since = 0, time.monotonic()

        def held_back() -> bool:
            nonlocal progress, since
            sent = sum(map(size_of, sender.history.sent))
            require(sent < self.queue_limit_bytes, "drain() never held the sender back.")
            if sent > progress:
                progress, since = sent, time.monotonic()
            return time.monotonic() > since + 0.5 or sender.history.view != view

        patient.wait(held_back, "the sender to be held back")
        patient.do(sender, "ping")
        require(
            sender.history.view == view, "The sender was held back only until the timeout, or not at all."
        )
        slow.thaw()
        patient.do(sender, "stop_flood")
        _quiesce_undisturbed(patient, sender, other, slow)
        patient.check()

    def test_members_with_different_timeouts_keep_each_other(self, group: Group) -> None:
        quick = [group.start(slot) for slot in (0, 1)]
        tolerant = group.start(2, timeout_s=self.long_timeout_s)
        group.gather(*quick, tolerant)
        later = time.monotonic() + 1.5 * group.timeout_s
        view = tolerant.history.view
        group.wait(lambda: any(lease.at > later for lease in quick[0].history.leases), "a renewed lease")
        require(
            all(each.history.view == view for each in (*quick, tolerant)), "An idle group changed its view."
        )
        group.check()

    def test_nobody_joins_without_the_key(self, group: Group) -> None:
        members = group.form(2)
        stranger = group.start(2, keys=[NEW_KEY])
        group.wait(lambda: stranger.failures or stranger.histories, "the stranger to try")
        enough = time.monotonic() + 1.5 * group.timeout_s
        group.wait(lambda: stranger.failures or time.monotonic() > enough, "the stranger to have its chance")
        group.quiesce(*members)
        seen = {who for member in members for each in member.history.views for who in each.view.members}
        require(
            seen.isdisjoint(history.incarnation for history in stranger.histories), "The stranger got in."
        )
        group.check()

    def test_members_meet_at_every_step_of_a_key_rotation(self, patient: Group) -> None:
        members = patient.form(3)
        for keys in ([KEY, NEW_KEY], [NEW_KEY, KEY], [NEW_KEY]):
            for slot in range(3):
                patient.do(members[slot], "leave")
                patient.do(members[slot], "close")
                members[slot].kill()
                members[slot] = patient.start(slot, keys=keys)
                patient.gather(*members)
        patient.check()

    def test_the_last_hint_outlives_the_group(self, patient: Group) -> None:
        (first,) = patient.form(1)
        self._expect_hint(patient, first, b"")
        first.command("remember", "early")
        first.command("remember", "late", MAX_HINT_BYTES // 4)
        patient.do(first, "leave")
        first.kill()
        patient.gather(second := patient.start(1))
        self._expect_hint(patient, second, b"late" * (MAX_HINT_BYTES // 4))
        patient.check()

    def test_a_dropped_member_does_not_overwrite_a_later_hint(self, patient: Group) -> None:
        *others, sleeper = sorted(patient.form(3), key=_rank)
        sleeper.freeze()
        sleeper.command("remember", "stale")
        others[0].command("expel", sleeper.incarnation.hex())
        patient.gather(*others)
        others[0].command("remember", "later")
        patient.do(others[0], "leave")
        sleeper.thaw()
        patient.gather(others[1], sleeper)
        patient.do(others[0], "join")
        patient.gather(*others, sleeper)
        self._expect_hint(patient, others[0], b"later")
        patient.check()

    def _expect_hint(self, group: Group, member: Member, hint: bytes) -> None:
        group.do(member, "recall")
        found = member.done[-1].answer or b""
        lost = not found and not self.keeps_hints
        require(found == hint or lost, f"It recalls {found[:20]!r}, and not {hint[:20]!r}.")


def _rank(member: Member) -> int:
    return member.history.views[-1].view.members.index(member.incarnation)


def _quiesce_undisturbed(group: Group, *members: Member) -> None:
    view = members[0].history.view
    group.quiesce(*members)
    require(all(member.history.view == view for member in members), "The view changed without a cause.")
